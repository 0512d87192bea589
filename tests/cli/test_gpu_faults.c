/* demo and doctor on simulated machines, sound and faulty. */
#include <stdlib.h>
#include <unistd.h>

#include "run.h"

static process command;

static void run_demo(int status) {
    enter_scratch();
    write_sample("model");
    RUN(&command, status, "demo", "model", "--versions", "4");
    CHECK_EQ(unlink("model"), 0);
}

TEST(two_gpus_with_peer_access) {
    run_demo(0);
    CHECK_HAS(command.out, "actor 0    cuda:0   cuda ");
    CHECK_HAS(command.out, "actor 1    cuda:1   cuda-peer ");
    CHECK_HAS(command.out, "actor 2    host     host-mirror ");
    RUN(&command, 0, "doctor");
    CHECK_EQ(occurrences(command.out, "ok       cuda:"), 8);
    CHECK_EQ(occurrences(command.out, "by CUDA IPC"), 2);
    CHECK_EQ(occurrences(command.out, "by peer access"), 2);
}

TEST(two_gpus_without_peer_access) {
    setenv("GPUSIM_PEER_ACCESS", "0", 1);
    run_demo(0);
    CHECK_HAS(command.out, "actor 1    cuda:1   host-mirror ");
    CHECK_HAS(command.out, "Actor 1 reads a mirror: ");
    RUN(&command, 0, "doctor");
    CHECK_HAS(command.out, "ok       cuda:1 to cuda:1 ");
    CHECK_HAS(command.out, "warning  cuda:0 to cuda:1 ");
    CHECK_HAS(command.out, "nvidia-smi topo");
}

TEST(ipc_that_is_refused_or_reads_zeros) {
    const char *const faults[] = {"GPUSIM_IPC_REFUSED", "GPUSIM_IPC_ZEROS"};
    setenv("GPUSIM_GPUS", "1", 1);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        setenv(faults[i], "1", 1);
        run_demo(0);
        CHECK_HAS(command.out, "actor 0    cuda:0   host-mirror ");
        RUN(&command, 0, "doctor");
        CHECK_HAS(command.out, "warning  cuda:0 to cuda:0   works only by the slower host-mirror");
        CHECK(!strstr(command.out, "ok       NCCL") || strstr(command.out, "need CUDA IPC"));
        unsetenv(faults[i]);
    }
}

TEST(the_doctor_says_how_host_slots_are_pinned) {
    setenv("GPUSIM_GPUS", "1", 1);
    RUN(&command, 0, "doctor");
    CHECK_HAS(command.out, "ok       host to cuda:0     the GPU read every byte from pinned slots");
    setenv("GPUSIM_NO_READ_ONLY", "1", 1);
    RUN(&command, 0, "doctor");
    CHECK_HAS(command.out, "ok       host to cuda:0 ");
    CHECK_HAS(command.out, "since read-only was refused (cudaHostRegister failed");
    setenv("GPUSIM_REGISTER_FAILS", "1", 1);
    RUN(&command, 0, "doctor");
    CHECK_HAS(command.out, "warning  host to cuda:0 ");
    CHECK_HAS(command.out, "each pull waits for the GPU (cudaHostRegister failed");
}

TEST(a_gpu_that_is_full_or_faults) {
    const char *const faults[] = {"GPUSIM_OUT_OF_MEMORY", "GPUSIM_DEVICE_ERROR"};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        setenv(faults[i], "1", 1);
        run_demo(1);
        CHECK_EQ(strlen(command.out), 0);
        RUN(&command, 1, "doctor");
        CHECK_HAS(command.out, "ok       shared memory ");
        CHECK_EQ(occurrences(command.out, "failed   cuda:"), 2);
        unsetenv(faults[i]);
    }
}

TEST(no_driver) {
    setenv("GPUSIM_NO_DRIVER", "1", 1);
    run_demo(0);
    CHECK_HAS(command.out, "back end   host (");
    CHECK_HAS(command.out, "driver");
}
