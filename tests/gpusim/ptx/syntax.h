/* The parts of PTX text that need no context: tokens, types and opcodes. */
#ifndef GPUSIM_SYNTAX_H
#define GPUSIM_SYNTAX_H

#include "machine.h"

/* The tokens of an entry, from its parameter list to its closing brace, as strings end to end and
 * then an empty one. The caller frees them. */
char *tokenise(const char *module, const char *name, size_t *count);

/* By a name such as "u32"; NULL if there is none. */
const type *find_type(const char *name);

/* Sets the handler, types, space and variant from a word such as "ld.global.v4.u32". `form` tells
 * moves with a vector apart. Returns false if no table has it with that many operands. */
bool find_opcode(const char *word, const char *form, int operands, instruction *in);

#endif
