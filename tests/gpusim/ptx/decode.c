/* Turns an entry's tokens into instructions whose operands are row numbers. */
#include "syntax.h"

#include <ctype.h>
#include <search.h>

/* A register, or with a count the registers name0, name1 and so on. */
typedef struct declaration {
    const char *name;
    uint32_t count, first_row;
    uint64_t mask;
    int depth;
} declaration;

typedef struct constant {
    uint32_t row;
    uint64_t value;
} constant;

typedef struct branch {
    uint32_t at;
    const char *label; /* NULL for the end */
} branch;

typedef struct decoder {
    ptx_kernel *kernel;
    char *token;
    const char *statement; /* its first word */
    int depth;             /* of braces */
    uint32_t row_count;
    struct hsearch_data names; /* a label's instruction, and a literal's or variable's row */
    LIST(declaration) registers;
    LIST(constant) constants;
    LIST(branch) branches;
    LIST(uint32_t) products; /* rows written by a multiply that names no rounding */
} decoder;

static const char *const fixed_names[FIXED_ROWS] = {
    "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",   "%ntid.y", "%ntid.z", "%ctaid.x", "%ctaid.y",
    "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "0",       "_",
};

static _Noreturn void refuse(const decoder *d, const char *what, const char *token) {
    gpusim_violation("%s has %s: %s, in the statement %s", d->kernel->name, what, token,
                     d->statement);
}

static char *take(decoder *d) {
    char *token = d->token;
    if (!*token)
        refuse(d, "unknown syntax", "an early end");
    d->token += strlen(token) + 1;
    return token;
}

static bool accept(decoder *d, const char *token) {
    return d->token[0] == token[0] && strcmp(d->token, token) == 0 && take(d);
}

static void expect(decoder *d, const char *token) {
    if (!accept(d, token))
        refuse(d, "unknown syntax", d->token);
}

/* An integer, or the bits of a float written as 0f... or 0d... */
static uint64_t literal(const decoder *d, const char *token) {
    char *end = NULL;
    bool is_float = token[0] == '0' && token[1] && strchr("fFdD", token[1]);
    uint64_t value = is_float ? strtoull(token + 2, &end, 16) : strtoull(token, &end, 0);
    if (end == token || (*end && strcmp(end, "U") != 0))
        refuse(d, "an unknown operand", token);
    return value;
}

static bool look_up(decoder *d, const char *name, uint32_t *number) {
    ENTRY *found = NULL;
    if (hsearch_r((ENTRY){.key = (char *)name}, FIND, &found, &d->names))
        *number = (uintptr_t)found->data;
    return found;
}

static void define(decoder *d, const char *name, uint32_t number) {
    ENTRY *entry = NULL;
    if (!hsearch_r((ENTRY){(char *)name, as_pointer(number)}, ENTER, &entry, &d->names) ||
        entry->key != name)
        refuse(d, "a name twice", name);
}

static uint32_t define_constant(decoder *d, const char *name, uint64_t value) {
    *APPEND(d->constants) = (constant){d->row_count, value};
    define(d, name, d->row_count);
    return d->row_count++;
}

static const type *take_type(decoder *d) {
    const char *token = take(d);
    const type *named = find_type(token + 1);
    if (!named)
        refuse(d, "an unknown type", token);
    return named;
}

static size_t round_up(size_t size, size_t grain) {
    return (size + grain - 1) / grain * grain;
}

/* Places a variable after the `used` bytes of the space at `base`. Its name becomes its address. */
static parameter declare_variable(decoder *d, uint64_t base, size_t *used) {
    size_t alignment = accept(d, ".align") ? literal(d, take(d)) : 0;
    size_t size_bytes = take_type(d)->bits / 8;
    size_t offset = round_up(*used, alignment ? alignment : size_bytes);
    if (accept(d, ".ptr") && (accept(d, ".global"), accept(d, ".align")))
        take(d);
    define_constant(d, take(d), base + offset);
    if (accept(d, "[")) {
        size_bytes *= literal(d, take(d));
        expect(d, "]");
    }
    *used = offset + size_bytes;
    return (parameter){offset, size_bytes};
}

static void declare_registers(decoder *d, const type *of) {
    if (!of)
        refuse(d, "an unknown type", d->token);
    do {
        declaration fresh = {
            .name = take(d), .first_row = d->row_count, .mask = of->mask, .depth = d->depth};
        if (accept(d, "<")) {
            fresh.count = literal(d, take(d));
            expect(d, ">");
        }
        d->row_count += fresh.count ? fresh.count : 1;
        *APPEND(d->registers) = fresh;
    } while (accept(d, ","));
}

static const declaration *find_register(const decoder *d, const char *name, uint32_t *found_row) {
    size_t stem = strcspn(name, "0123456789");
    for (size_t i = d->registers.count; i-- > 0;) {
        const declaration *each = &d->registers.items[i];
        uint32_t index = 0;
        if (each->count && name[stem] && strncmp(each->name, name, stem) == 0 && !each->name[stem])
            index = literal(d, name + stem);
        else if (each->count || strcmp(each->name, name) != 0)
            continue;
        *found_row = each->first_row + index;
        return index == 0 || index < each->count ? each : NULL;
    }
    return NULL;
}

/* Returns the operand's row, and adds a register's bits to `mask`. */
static uint32_t take_operand(decoder *d, uint64_t *mask) {
    const char *token = take(d);
    uint32_t found = 0;
    const declaration *declared = isdigit(*token) ? NULL : find_register(d, token, &found);
    if (declared)
        *mask |= declared->mask;
    else if (!look_up(d, token, &found))
        found = define_constant(d, token, literal(d, token));
    return found;
}

/* Flattens one comma-separated item, which may be a vector or an address, into the operands. */
static int take_item(decoder *d, instruction *in, int count, uint64_t *mask) {
    bool vector = accept(d, "{"), address = !vector && accept(d, "[");
    int first = count;
    do {
        if (count == MAX_OPERANDS)
            refuse(d, "too many operands", d->token);
        in->operands[count++] = take_operand(d, mask);
    } while (vector && accept(d, ","));
    if (address && accept(d, "+"))
        in->offset = (int64_t)literal(d, take(d));
    if (vector)
        in->elements = count - first;
    if (vector || address)
        expect(d, vector ? "}" : "]");
    return count;
}

/* The assembler may fuse such a pair, out of the interpreter's sight, and so change the bits. */
static void forbid_fusion(decoder *d, const instruction *in, const char *word) {
    if (in->variant == FUSIBLE_PRODUCT)
        *APPEND(d->products) = in->operands[0];
    for (size_t i = 0; in->variant == FUSIBLE_SUM && i < d->products.count; i++)
        if (d->products.items[i] == in->operands[1] || d->products.items[i] == in->operands[2])
            refuse(d, "a multiply and add that name no rounding and may be fused", word);
}

static void take_operation(decoder *d, const char *word, instruction *in) {
    const char *form = *d->token == '{' ? ".unpack" : "";
    uint64_t unused = 0;
    int count = 0;
    do {
        form = count && *d->token == '{' ? ".pack" : form;
        count = take_item(d, in, count, count ? &unused : &in->keep);
    } while (accept(d, ","));
    if (!find_opcode(word, form, count, in))
        refuse(d, "an unknown opcode", word);
    forbid_fusion(d, in, word);
}

static void take_instruction(decoder *d, const char *word) {
    instruction in = {.guard = ZERO, .elements = 1, .operands = {ZERO, ZERO, ZERO, ZERO, ZERO}};
    uint32_t at = d->kernel->code.count;
    if (*word == '@') {
        uint64_t unused = 0;
        in.negated = accept(d, "!");
        in.guard = take_operand(d, &unused);
        word = d->statement = take(d);
    }
    if (strcmp(word, "bra") == 0 || strcmp(word, "bra.uni") == 0)
        *APPEND(d->branches) = (branch){at, take(d)};
    else if (strcmp(word, "ret") == 0 || strcmp(word, "exit") == 0)
        *APPEND(d->branches) = (branch){at, NULL};
    else
        take_operation(d, word, &in);
    *APPEND(d->kernel->code) = in;
}

static void take_statement(decoder *d) {
    const char *word = d->statement = take(d);
    if (accept(d, ":")) {
        define(d, word, d->kernel->code.count);
        return;
    }
    if (strncmp(word, ".reg", 4) == 0)
        declare_registers(d, word[4] ? find_type(word + 5) : take_type(d));
    else if (strcmp(word, ".local") == 0)
        declare_variable(d, LOCAL_BASE, &d->kernel->local_bytes);
    else if (strcmp(word, ".shared") == 0)
        declare_variable(d, SHARED_BASE, &d->kernel->shared_bytes);
    else if (strcmp(word, ".pragma") == 0)
        while (*d->token != ';')
            take(d);
    else
        take_instruction(d, word);
    expect(d, ";");
}

static void take_body(decoder *d) {
    do {
        if (accept(d, "{")) {
            d->depth++;
        } else if (accept(d, "}")) {
            d->depth--;
            while (d->registers.count &&
                   d->registers.items[d->registers.count - 1].depth > d->depth)
                d->registers.count--;
        } else {
            take_statement(d);
        }
    } while (d->depth > 0);
}

static void take_header(decoder *d) {
    ptx_kernel *kernel = d->kernel;
    expect(d, "(");
    while (accept(d, ".param")) {
        parameter declared = declare_variable(d, PARAM_BASE, &kernel->parameter_bytes);
        *APPEND(kernel->parameters) = declared;
        accept(d, ",");
    }
    expect(d, ")");
    while (*d->token != '{') {
        if (!accept(d, ".maxntid") && !accept(d, ".maxnreg"))
            expect(d, ".minnctapersm");
        do
            take(d);
        while (accept(d, ","));
    }
}

static void link_kernel(decoder *d) {
    ptx_kernel *kernel = d->kernel;
    for (size_t i = 0; i < d->branches.count; i++) {
        const branch *each = &d->branches.items[i];
        uint32_t *target = &kernel->code.items[each->at].target;
        *target = kernel->code.count;
        if (each->label && !look_up(d, each->label, target))
            refuse(d, "an unknown label", each->label);
    }
    kernel->local = zeroed(LANES * kernel->local_bytes);
    kernel->shared = zeroed(kernel->shared_bytes);
    kernel->shared_uses = zeroed(kernel->shared_bytes * sizeof *kernel->shared_uses);
    kernel->rows = present(aligned_alloc(sizeof(row), d->row_count * sizeof(row)));
    memset(kernel->rows, 0, d->row_count * sizeof(row));
    for (size_t i = 0; i < d->constants.count; i++)
        for (int lane = 0; lane < LANES; lane++)
            kernel->rows[d->constants.items[i].row][lane] = d->constants.items[i].value;
}

ptx_kernel *ptx_decode(const char *module, const char *name) {
    size_t token_count = 0;
    char *tokens = tokenise(module, name, &token_count);
    decoder d = {.kernel = zeroed(sizeof(ptx_kernel)),
                 .token = tokens,
                 .statement = ".entry",
                 .row_count = FIXED_ROWS};
    *d.kernel = (ptx_kernel){.name = name};
    if (!hcreate_r(token_count / 2 + 2 * FIXED_ROWS, &d.names))
        present(NULL);
    for (uint32_t i = 0; i < FIXED_ROWS; i++)
        define(&d, fixed_names[i], i);
    take_header(&d);
    take_body(&d);
    link_kernel(&d);
    hdestroy_r(&d.names);
    free(d.registers.items);
    free(d.constants.items);
    free(d.branches.items);
    free(d.products.items);
    free(tokens);
    return d.kernel;
}
