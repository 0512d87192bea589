/* A game that asks a policy for every move, and tells a learner how the move went. It is dealt four
 * cards, and wins by picking the highest. It ends when it has won 80 of 100 deals.
 *
 *     cc game.c -o game $(pkg-config --cflags --libs weightcast)
 *     python train.py ./game */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <weightcast/weightcast.h>

enum { CARDS = 4, DEALS = 100, ENOUGH_WINS = 80, MOST_ROUNDS = 1000 };

static float cards[CARDS], reward;
static int64_t pick, version;

static const wcast_tensor tensors[] = {
    {.name = "reward", .data = &reward, .dtype = WCAST_FLOAT32},
    {.name = "cards",
     .data = cards,
     .dtype = WCAST_FLOAT32,
     .rank = 1,
     .shape = (int64_t[]){CARDS}},
    {.name = "pick", .data = &pick, .dtype = WCAST_INT64},
    {.name = "version", .data = &version, .dtype = WCAST_INT64},
};

static void check(wcast_status status) {
    if (status == WCAST_OK)
        return;
    fprintf(stderr, "game: %s\n", wcast_last_error());
    exit(1);
}

static float draw(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (float)(*seed >> 40) / (1 << 23) - 1;
}

static bool play(wcast_batcher *policy, wcast_batcher *learner, uint64_t *seed) {
    for (int card = 0; card < CARDS; card++)
        cards[card] = draw(seed);
    wcast_request request = WCAST_REQUEST_INIT;
    request.label = "act";
    request.inputs = &tensors[1]; /* cards */
    request.input_count = 1;
    request.replies = &tensors[2]; /* pick and version */
    request.reply_count = 2;
    check(wcast_batcher_submit(policy, &request));

    reward = 1;
    for (int card = 0; card < CARDS; card++)
        reward = cards[card] > cards[pick] ? 0 : reward;
    request.label = "learn";
    request.inputs = &tensors[0]; /* reward, cards and pick */
    request.input_count = 3;
    request.reply_count = 0;
    check(wcast_batcher_submit(learner, &request));
    return reward > 0;
}

int main(int count, char **arguments) {
    if (count != 4) {
        fprintf(stderr, "usage: game POLICY LEARNER SEED\n");
        return 2;
    }
    wcast_batcher *policy, *learner;
    check(wcast_batcher_attach(arguments[1], 120 * WCAST_SECOND, &policy));
    check(wcast_batcher_attach(arguments[2], 120 * WCAST_SECOND, &learner));
    uint64_t seed = strtoull(arguments[3], NULL, 10);
    int wins = 0;
    for (int round = 0; round < MOST_ROUNDS && wins < ENOUGH_WINS; round++) {
        wins = 0;
        for (int deal = 0; deal < DEALS; deal++)
            wins += play(policy, learner, &seed);
        printf("game %s: won %d of %d, now against version %" PRId64 "\n", arguments[3], wins,
               DEALS, version);
    }
    check(wcast_batcher_close(policy));
    check(wcast_batcher_close(learner));
    return wins < ENOUGH_WINS;
}
