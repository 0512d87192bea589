/* The ranges that a profiler receives. NVTX ignores a wrong path, so they must be seen to arrive.
 */
#include "channel/weights.h"

#include <dlfcn.h>
#include <stdlib.h>

static void check_recorded(const char *line) {
    void *recorder = dlopen(RECORDER, RTLD_NOW | RTLD_NOLOAD);
    CHECK(recorder);
    const char *recorded = dlsym(recorder, "recorded");
    if (!strstr(recorded, line))
        FAIL("no \"%s\" in:\n%s", line, recorded);
}

TEST(a_channel_reports_its_ranges_with_their_versions) {
    setenv("NVTX_INJECTION64_PATH", RECORDER, 1);
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 2));
    CHECK_OK(wcast_subscriber_close(subscribe(WCAST_HOST)));
    job_end(&run);
    check_recorded("weightcast/publish 2\n");
    check_recorded("weightcast/flatten 2\n");
    check_recorded("weightcast/commit 2\n");
    check_recorded("weightcast/wait 2\n");
    check_recorded("weightcast/pull 2\n");
    if (test_device() != WCAST_HOST) {
        check_recorded("wcast-complete: weightcast/commit 1\n");
        check_recorded("wcast-mirror: weightcast/mirror 2\n");
    }
}
