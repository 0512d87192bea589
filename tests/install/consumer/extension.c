/* Stands for a user's Python extension, which is loaded beside the weightcast package. */
#include <weightcast/weightcast.h>

unsigned exchange_threads(unsigned count) {
    unsigned before = wcast_threads();
    wcast_set_threads(count);
    return before;
}
