/* Ranks from the variables that job launchers set. */
#include "base/status.h"

#include <stdlib.h>
#include <weightcast/relay.h>

/* The rank, their count and the local rank. Slurm comes last, since it often starts the others. */
static const char *const launchers[][3] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
};

static wcast_status read_variable(const char *name, long least, long most, int32_t *value) {
    const char *text = getenv(name);
    char *end = NULL;
    long number = text ? strtol(text, &end, 10) : 0;
    if (text && (end == text || *end != '\0' || number < least || number > most))
        return wc_fail(WCAST_ERR_INVALID, "%s is \"%.40s\", not a whole number from %ld to %ld",
                       name, text, least, most);
    *value = (int32_t)number;
    return WCAST_OK;
}

wcast_status wcast_launcher_ranks(int32_t *rank, int32_t *rank_count, int32_t *local_rank) {
    WC_REQUIRE(rank && rank_count && local_rank);
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        const char *const *names = launchers[i];
        if (!getenv(names[0]) || !getenv(names[1]))
            continue;
        WC_TRY(read_variable(names[1], 1, WCAST_MAX_RANKS, rank_count));
        WC_TRY(read_variable(names[0], 0, *rank_count - 1, rank));
        /* Slurm's own MPI support sets the PMI variables, but not their local rank. */
        return read_variable(getenv(names[2]) ? names[2] : "SLURM_LOCALID", 0, *rank_count - 1,
                             local_rank);
    }
    return wc_fail(WCAST_ERR_NOT_FOUND,
                   "no launcher has given this process a rank; start it with torchrun, srun or "
                   "mpirun, or set RANK and WORLD_SIZE");
}
