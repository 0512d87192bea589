/* What the doctor's checks share. A new one is a function, and a row in doctor.c's table. */
#ifndef CLI_DOCTOR_H
#define CLI_DOCTOR_H

#include "base/json_writer.h"
#include "cli/support/trial.h"

typedef enum cli_verdict {
    CLI_WORKS,
    CLI_ABSENT,  /* this machine or build does not have it */
    CLI_WARNING, /* it works, but slowly or only for small models */
    CLI_FAILED   /* makes the command fail */
} cli_verdict;

typedef struct cli_doctor {
    wc_json_writer *json; /* NULL when the report is for people */
    int gpus;             /* once the check of CUDA has run */
    bool lacks_ipc;       /* on some GPU, once the GPUs have been checked */
    int failures;
} cli_doctor;

/* Reports one finding at once, since the next may take a while. `remedy` may be NULL. */
void cli_doctor_report(cli_doctor *doctor, cli_verdict verdict, const char *check,
                       const char *detail, const char *remedy);

/* In nccl.c. */
void cli_check_nccl(cli_doctor *doctor);

/* A probe sends a few versions of a small model from one device to another and checks them. It runs
 * in a child, where a driver that crashes or hangs cannot take the doctor with it. */
typedef struct cli_probe {
    wcast_device learner, actor;
    bool in_one_process;
} cli_probe;

bool cli_probe_run(cli_probe probe, cli_route *route);

#endif
