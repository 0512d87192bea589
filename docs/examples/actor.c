/* An actor in C, with no framework, for the linear policy that actor_learner.py publishes. It pulls
 * each version into arrays of its own and prints its answer to one observation.
 *
 *     cc actor.c $(pkg-config --cflags --libs weightcast) -o actor
 *     ./actor NAME & python actor_learner.py NAME */
#include <inttypes.h>
#include <stdio.h>
#include <weightcast/weightcast.h>

enum { INPUTS = 4 };

static float weight[INPUTS], bias;

/* The names and shapes of torch.nn.Linear(4, 1). A pull checks them, and converts any float. */
static const int64_t weight_shape[] = {1, INPUTS}, bias_shape[] = {1};
static const wcast_tensor policy[] = {
    {.name = "weight", .data = weight, .dtype = WCAST_FLOAT32, .rank = 2, .shape = weight_shape},
    {.name = "bias", .data = &bias, .dtype = WCAST_FLOAT32, .rank = 1, .shape = bias_shape},
};

static float act(const float *observation) {
    float action = bias;
    for (int i = 0; i < INPUTS; i++)
        action += weight[i] * observation[i];
    return action;
}

/* Returns once the learner has finished, and fails if it is lost and no successor comes. */
static wcast_status follow(wcast_subscriber *subscriber) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    options.wait = true;
    wcast_version held = {0};
    wcast_status status;
    bool more;
    while ((status = wcast_subscriber_follow(subscriber, &held, &options, &more)) == WCAST_OK &&
           more) {
        status = wcast_subscriber_pull(subscriber, policy, 2, NULL, &held);
        if (status == WCAST_OK)
            printf("version %" PRIu64 ": %.4f\n", held.number, act((const float[]){1, 2, 3, 4}));
        else if (status != WCAST_ERR_PEER_LOST) /* after a loss, the loop waits for a successor */
            break;
    }
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: actor NAME\n", stderr);
        return 2;
    }
    wcast_subscriber *subscriber;
    wcast_status status = wcast_subscriber_open(argv[1], NULL, &subscriber);
    if (status == WCAST_OK)
        status = follow(subscriber);
    if (status != WCAST_OK)
        fprintf(stderr, "actor: %s\n", wcast_last_error());
    wcast_subscriber_close(subscriber);
    return status != WCAST_OK;
}
