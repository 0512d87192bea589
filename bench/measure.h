/* Timing for the benchmarks. Contenders take turns within each round, and a result is the median
 * over rounds of their ratio, so a machine's drift and other work hit all alike. */
#ifndef BENCH_MEASURE_H
#define BENCH_MEASURE_H

#include <weightcast/weightcast.h>

enum { MAX_ROUNDS = 1001 };

/* One contender's seconds, round by round. */
typedef struct series {
    double seconds[MAX_ROUNDS];
    int count;
} series;

/* On a clock that all processes share. */
double now_seconds(void);

void series_add(series *s, double seconds);
double series_percentile(const series *s, int percent); /* below 100 */
double series_median(const series *s);
double median_ratio(const series *numerator, const series *denominator);

/* The preamble of a host benchmark: the release, the CPU and its load. */
void print_hardware(void);

/* These end the program with a message unless the call succeeded. */
void must(wcast_status status);
#define must_system(succeeded, call) ((succeeded) ? (void)0 : fail_system(call))
_Noreturn void fail_system(const char *call);

#endif
