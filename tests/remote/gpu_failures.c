/* A GPU that fails while a finishing learner leaves its versions for a separate pusher. */
#include "disk.h"
#include "gpusim/gpusim.h"
#include "job.h"
#include "stored.h"

static _Atomic bool has_warned;

static void note_warning(const char *message) {
    if (strstr(message, "may lack kept versions"))
        has_warned = true;
}

static bool host_mirror_has_all(wcast_version last) {
    const wcast_stats *stats = NULL;
    bool has_all = wcast_stats_read(NAME "@host", &stats) == WCAST_OK && stats->channel &&
                   stats->channel->version == last.number && stats->channel->kept.count == 1;
    wcast_stats_free(stats);
    return has_all;
}

/* Returns false if the close makes fewer CUDA calls than that. The pusher is held in the version
 * before the kept one, and the host mirror is idle. */
static bool finish_with_failed_call(long call) {
    learner trainer;
    wcast_pusher *pusher = pusher_open(0);
    learner_init(&trainer, 0, MODEL_BYTES);
    trainer.options.remote = NULL;
    CHECK_OK(learner_create(&trainer));
    learner_push(&trainer, ALL);
    disk.held_put_bytes = 1;
    learner_publish(&trainer, FEW);
    AWAIT(disk.held_puts == 1);
    learner_publish(&trainer, FEW | KEPT);
    learner_publish(&trainer, FEW);
    AWAIT(host_mirror_has_all(trainer.last));

    has_warned = false;
    gpusim_set("FAIL_CALL", call);
    wcast_status status = learner_close(&trainer);
    bool has_struck = gpusim_get("FAIL_CALL") == 0;
    gpusim_set("FAIL_CALL", 0);
    disk.held_put_bytes = 0;
    if (has_warned)
        CHECK_OK(status);
    if (status == WCAST_OK)
        CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
    wcast_pusher_close(pusher);
    if (status == WCAST_OK)
        check_finished_log(trainer.last);
    else
        check_log();
    return has_struck;
}

TEST(a_kept_version_that_cannot_leave_the_gpu_costs_a_warning_and_not_the_last_version) {
    wcast_set_warning_handler(note_warning);
    int warnings = 0;
    for (long call = 1; finish_with_failed_call(call); call++)
        warnings += has_warned;
    CHECK(warnings > 0);
}
