/* Cuts an entry into tokens, and looks opcodes up in the instruction tables. */
#include "syntax.h"

#include <ctype.h>

#define MASK(bits) (UINT64_MAX >> (64 - (bits)))
#define PLAIN(name, family, bits)                                                                  \
    { name, family, bits, MASK(bits), 0 }
#define SIGNED(bits)                                                                               \
    { "s" #bits, INTEGER, bits, MASK(bits), MASK(bits) / 2 + 1 }
#define INTEGERS(bits)                                                                             \
    PLAIN("b" #bits, INTEGER, bits), PLAIN("u" #bits, INTEGER, bits), SIGNED(bits)

static const type types[] = {
    INTEGERS(32),
    INTEGERS(64),
    INTEGERS(16),
    INTEGERS(8),
    PLAIN("pred", PREDICATE, 1),
    PLAIN("f32", F32, 32),
    PLAIN("f64", F64, 64),
    PLAIN("f16", F16, 16),
    PLAIN("bf16", BF16, 16),
    PLAIN("f16x2", F16X2, 32),
    PLAIN("bf16x2", BF16X2, 32),
};

static const char *const spaces[] = {
    [GENERIC] = "", [GLOBAL] = "global", [PARAM] = "param", [LOCAL] = "local", [SHARED] = "shared"};

/* These steer caches, and change no result. */
static const char *const hints[] = {
    "nc",
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "volatile",
    "L1::no_allocate",
    "L1::evict_first",
    "L1::evict_last",
    "L1::evict_normal",
    "L1::evict_unchanged",
    "L2::64B",
    "L2::128B",
    "L2::256B",
};

static const char *find_entry(const char *module, const char *name) {
    for (const char *at = module; (at = strstr(at, ".entry "));) {
        at += strlen(".entry ");
        if (strncmp(at, name, strlen(name)) == 0 && at[strlen(name)] == '(')
            return at + strlen(name);
    }
    gpusim_violation("the PTX of %s is missing or compressed: use nvcc --no-compress", name);
}

uint64_t ptx_max_threads(const char *module, const char *name) {
    const char *header = find_entry(module, name);
    const char directive[] = ".maxntid";
    char *at = memmem(header, strcspn(header, "{"), directive, strlen(directive));
    if (!at)
        return 1024;
    uint64_t threads = strtoull(at + strlen(directive), &at, 10);
    while (*at == ',')
        threads *= strtoull(at + 1, &at, 10);
    return threads;
}

/* Skips blanks, comments and line information. */
static const char *next_token(const char *at) {
    for (;;) {
        at += strspn(at, " \t\r\n");
        if ((at[0] != '/' || at[1] != '/') && (strncmp(at, ".loc", 4) != 0 || !isspace(at[4])))
            return at;
        at += strcspn(at, "\n");
    }
}

/* A word, with any dots and double colons, or else one character. */
static size_t token_length(const char *at) {
    size_t length = *at == '-';
    for (;; length++) {
        if (at[length] == ':' && at[length + 1] == ':')
            length++;
        else if (!isalnum(at[length]) && !(at[length] && strchr("_$%.", at[length])))
            return length ? length : 1;
    }
}

char *tokenise(const char *module, const char *name, size_t *count) {
    const char *at = find_entry(module, name);
    char *tokens = zeroed(2 * strlen(at) + 1), *out = tokens;
    *count = 0;
    for (int depth = 0; *(at = next_token(at));) {
        size_t length = token_length(at);
        out = (char *)mempcpy(out, at, length) + 1;
        ++*count;
        depth += *at == '{';
        if (*at == '}' && --depth == 0)
            break;
        at += length;
    }
    return tokens;
}

const type *find_type(const char *name) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].name[0] == name[0] && strcmp(types[i].name, name) == 0)
            return &types[i];
    return NULL;
}

static int index_of(const char *word, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(words[i], word) == 0)
            return (int)i;
    return -1;
}

/* Returns false for a modifier that is part of the opcode's name. */
static bool absorb(const char *modifier, instruction *in) {
    const type *named = find_type(modifier);
    if (named && !in->from) {
        *(in->to ? &in->from : &in->to) = named;
        return true;
    }
    int where = index_of(modifier, spaces, COUNT_OF(spaces));
    if (where > 0)
        in->space = where;
    return where > 0 || index_of(modifier, hints, COUNT_OF(hints)) >= 0;
}

static bool fits(const type *given, int families) {
    return given ? families & given->family : !families;
}

static const opcode *find_row(const char *name, int operands, const instruction *in) {
    static const opcode *const tables[] = {integer_opcodes, access_opcodes, float_opcodes,
                                           barrier_opcodes, NULL};
    for (size_t i = 0; tables[i]; i++)
        for (const opcode *each = tables[i]; each->name; each++)
            if (each->operands == operands && fits(in->to, each->families) &&
                fits(in->from, each->source_families) && each->name[0] == name[0] &&
                strcmp(each->name, name) == 0)
                return each;
    return NULL;
}

bool find_opcode(const char *word, const char *form, int operands, instruction *in) {
    char parts[96], name[2 * sizeof parts], *rest = parts;
    if (strlen(word) >= sizeof parts)
        return false;
    memcpy(parts, word, strlen(word) + 1);
    char *end = stpcpy(name, strsep(&rest, "."));
    for (const char *modifier; (modifier = strsep(&rest, "."));)
        if (!absorb(modifier, in))
            end = stpcpy(stpcpy(end, "."), modifier);
    stpcpy(end, strcmp(name, "mov") == 0 ? form : "");
    const opcode *found = find_row(name, operands, in);
    if (!found)
        return false;
    in->run = found->run;
    in->variant = found->variant;
    in->from = in->from ? in->from : in->to;
    return true;
}
