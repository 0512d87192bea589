/* Runs full and partial publishes for every placing of source, slots and destination. */
#ifndef TESTS_CHANNEL_PAIRINGS_H
#define TESTS_CHANNEL_PAIRINGS_H

#include "weights.h"

void try_every_pairing(int gpus);

#endif
