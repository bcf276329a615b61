/* Preloaded into a one-thread Python, this adds up the time that it spends without the GIL. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

long long nanoseconds_without_gil;
static long long released_at;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void *PyEval_SaveThread(void) {
    static void *(*release)(void);
    if (!release) release = dlsym(RTLD_NEXT, "PyEval_SaveThread");
    void *state = release();
    released_at = now();
    return state;
}

void PyEval_RestoreThread(void *state) {
    static void (*acquire)(void *);
    if (!acquire) acquire = dlsym(RTLD_NEXT, "PyEval_RestoreThread");
    if (released_at) nanoseconds_without_gil += now() - released_at;
    released_at = 0;
    acquire(state);
}
