/* The clock, medians, and giving up. */
#include "measure.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void series_add(series *s, double seconds) {
    if (s->count < MAX_ROUNDS)
        s->seconds[s->count++] = seconds;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double series_percentile(const series *s, int percent) {
    series sorted = *s;
    qsort(sorted.seconds, sorted.count, sizeof *sorted.seconds, compare);
    return sorted.seconds[sorted.count * percent / 100];
}

double series_median(const series *s) {
    return series_percentile(s, 50);
}

double median_ratio(const series *numerator, const series *denominator) {
    series ratios = {.count = 0};
    for (int round = 0; round < numerator->count; round++)
        series_add(&ratios, numerator->seconds[round] / denominator->seconds[round]);
    return series_median(&ratios);
}

void must(wcast_status status) {
    if (status != WCAST_OK) {
        fprintf(stderr, "%s\n", wcast_last_error());
        exit(1);
    }
}

void fail_system(const char *call) {
    perror(call);
    exit(1);
}

void print_hardware(void) {
    char line[256], cpu[128] = "an unnamed CPU";
    FILE *info = fopen("/proc/cpuinfo", "re");
    while (info && fgets(line, sizeof line, info))
        if (sscanf(line, "model name : %127[^\n]", cpu) == 1)
            break;
    if (info)
        fclose(info);
    double load = 0;
    getloadavg(&load, 1);
    printf("weightcast %s, %s kernels, %u threads, compiler %s\n", wcast_release(),
           wcast_host_isa(), wcast_threads(), __VERSION__);
    printf("%s, %ld CPUs online, %.0f GiB of memory, load %.1f\n", cpu,
           sysconf(_SC_NPROCESSORS_ONLN),
           (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE) / (1 << 30), load);
    puts(
        "Medians of interleaved rounds. \"of\" is our speed as a share of the best flat copy's.\n");
}
