/* The matrix behind pairings.h. Each case has an owner and a reader here, and an attached
 * publisher and a reader in another process, which is what goes through CUDA IPC. */
#include "pairings.h"

/* A place is a device; or one tensor on the host and the rest on the first GPU; or like that, but
 * for one on the second GPU. */
enum { MIXED = 3, SPREAD, PLACES };

static void place_weights(weights *model, int place) {
    weights_create(model, place >= MIXED ? WCAST_CUDA(0) : place);
    if (place >= MIXED)
        tensor_move(&model->tensors[1], WCAST_HOST);
    if (place == SPREAD)
        tensor_move(&model->tensors[2], WCAST_CUDA(1));
}

static bool exists(int place, int gpus) {
    return place == MIXED || place <= gpus || (place == SPREAD && gpus > 1);
}

static void publish_and_pull(wcast_publisher *publisher, weights *source, int place) {
    weights destination;
    place_weights(&destination, place);
    wcast_subscriber *subscriber = subscribe(destination.tensors[0].device);
    expect(subscriber, &destination, publish(publisher, source, 50));
    for (int index = 0; index < WEIGHT_COUNT; index++) {
        weights_set(source->tensors, 999);
        publish_only(publisher, source, index, 60);
        CHECK_OK(wcast_subscriber_wait(subscriber, NULL, 60 * WCAST_SECOND, NULL));
        if (index == 2)
            destination.since = (wcast_version){0};
        pull(subscriber, &destination);
        for (int i = 0; i < WEIGHT_COUNT; i++)
            tensor_check(&destination.tensors[i], i <= index ? 60 : 50);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    weights_free(&destination);
}

static void try_every_end(wcast_publisher *publisher, int gpus) {
    for (int from = 0; from < PLACES; from++) {
        if (!exists(from, gpus))
            continue;
        weights source;
        place_weights(&source, from);
        for (int to = 0; to < PLACES; to++)
            if (exists(to, gpus))
                publish_and_pull(publisher, &source, to);
        weights_free(&source);
    }
}

CHILD(other_process) {
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
    try_every_end(publisher, (int)argument);
    CHECK_OK(wcast_publisher_close(publisher));
}

void try_every_pairing(int gpus) {
    weights model;
    weights_create(&model, WCAST_HOST);
    for (wcast_device memory = WCAST_HOST; memory <= gpus; memory++) {
        wcast_publisher *publisher = create(&model, memory, 3);
        try_every_end(publisher, gpus);
        join_child(SPAWN(other_process, gpus));
        CHECK_OK(wcast_publisher_close(publisher));
    }
    weights_free(&model);
}
