/* The versions of a trial's model. */
#include "cli/support/model.h"
#include "files.h"

TEST(each_version_changes_every_byte) {
    cli_model model;
    CHECK_CLI(cli_model_open(&model, "", 1, WCAST_HOST));
    const wcast_tensor *tensor = &model.tensors[model.count - 1];
    const char *now = tensor->data;
    for (uint64_t version = 1; version < 70000; version++) {
        char before[16];
        memcpy(before, now, wcast_tensor_size(tensor));
        CHECK_CLI(cli_model_set(&model, version));
        for (size_t i = 0; i < wcast_tensor_size(tensor); i++)
            CHECK(before[i] != now[i]);
    }
    cli_model_close(&model);
}
