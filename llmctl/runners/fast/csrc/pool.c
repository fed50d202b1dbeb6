#include "pool.h"

#include <stdint.h>
#include <stdlib.h>

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread_handle;
typedef SRWLOCK mutex;
typedef CONDITION_VARIABLE condition;
#define THREAD_RESULT DWORD WINAPI
#define thread_start(t, run, argument) ((*(t) = CreateThread(NULL, 0, run, argument, 0, NULL)) != NULL)
#define thread_join(t) (WaitForSingleObject(t, INFINITE), CloseHandle(t))
#define thread_yield SwitchToThread
#define cpu_pause YieldProcessor
#define sleep_init(m, c) (InitializeSRWLock(m), InitializeConditionVariable(c))
#define sleep_destroy(m, c) ((void)0)
#define mutex_lock AcquireSRWLockExclusive
#define mutex_unlock ReleaseSRWLockExclusive
#define condition_wait(c, m) SleepConditionVariableSRW(c, m, INFINITE, 0)
#define condition_wake WakeAllConditionVariable
#else
#include <pthread.h>
#include <sched.h>
typedef pthread_t thread_handle;
typedef pthread_mutex_t mutex;
typedef pthread_cond_t condition;
#define THREAD_RESULT void *
#define thread_start(t, run, argument) (pthread_create(t, NULL, run, argument) == 0)
#define thread_join(t) pthread_join(t, NULL)
#define thread_yield sched_yield
#if defined(__x86_64__)
#define cpu_pause __builtin_ia32_pause
#elif defined(__aarch64__)
#define cpu_pause() __asm__ volatile("isb")
#else
#define cpu_pause() ((void)0)
#endif
#define sleep_init(m, c) (pthread_mutex_init(m, NULL), pthread_cond_init(c, NULL))
#define sleep_destroy(m, c) (pthread_mutex_destroy(m), pthread_cond_destroy(c))
#define mutex_lock pthread_mutex_lock
#define mutex_unlock pthread_mutex_unlock
#define condition_wait pthread_cond_wait
#define condition_wake pthread_cond_broadcast
#endif

/* A worker spins through the gaps between a step's operations, and sleeps after about a millisecond without one. */
enum { SPINS_PER_YIELD = 1024, SPINS_BEFORE_SLEEP = 32768 };

struct pool {
    counter phase;  /* Odd while a job is open. */
    counter inside; /* Workers that may be in the job. */
    counter sleeping, stopping, started;
    pool_job job;
    void *context;
    mutex lock;
    condition wake;
    char *scratch;
    size_t scratch_bytes, workers;
    thread_handle handles[];
};

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD) cpu_pause();
    else thread_yield();
}

void counter_wait(counter *c, long value) {
    for (unsigned spins = 1; counter_get(c) != value; spins++) relax(spins);
}

/* Waits until the phase differs from `last` or the pool is stopping, and returns the phase. It spins, then sleeps. */
static long next_phase(pool *p, long last) {
    for (unsigned spins = 1; spins < SPINS_BEFORE_SLEEP && counter_get(&p->phase) == last; spins++) relax(spins);
    if (counter_get(&p->phase) == last) {
        mutex_lock(&p->lock);
        counter_add(&p->sleeping, 1);
        while (counter_get(&p->phase) == last && !counter_get(&p->stopping)) condition_wait(&p->wake, &p->lock);
        counter_add(&p->sleeping, -1);
        mutex_unlock(&p->lock);
    }
    return counter_get(&p->phase);
}

/* A worker's loop. It checks the phase again after counting itself `inside`, since the job may have closed
   meanwhile. */
static THREAD_RESULT work(void *argument) {
    pool *p = argument;
    size_t thread = (size_t)counter_add(&p->started, 1) + 1;
    for (long phase = 0; !counter_get(&p->stopping);) {
        phase = next_phase(p, phase);
        if (!(phase & 1)) continue;
        counter_add(&p->inside, 1);
        if (counter_get(&p->phase) == phase) p->job(p->context, thread);
        counter_add(&p->inside, -1);
    }
    return 0;
}

static void wake_all(pool *p) {
    mutex_lock(&p->lock);
    condition_wake(&p->wake);
    mutex_unlock(&p->lock);
}

void pool_run(pool *p, pool_job job, void *context) {
    p->job = job;
    p->context = context;
    counter_add(&p->phase, 1);
    if (counter_get(&p->sleeping)) wake_all(p);
    job(context, 0);
    counter_add(&p->phase, 1);
    counter_wait(&p->inside, 0);
}

pool *pool_new(size_t threads) {
    pool *p = calloc(1, sizeof *p + threads * sizeof(thread_handle));
    if (!p) return NULL;
    sleep_init(&p->lock, &p->wake);
    while (p->workers + 1 < threads && thread_start(&p->handles[p->workers], work, p)) p->workers++;
    return p;
}

void pool_free(pool *p) {
    counter_add(&p->stopping, 1);
    wake_all(p);
    for (size_t i = 0; i < p->workers; i++) thread_join(p->handles[i]);
    sleep_destroy(&p->lock, &p->wake);
    free(p->scratch);
    free(p);
}

size_t pool_threads(const pool *p) { return p->workers + 1; }

void *pool_scratch(pool *p, size_t bytes) {
    if (!p->scratch || bytes > p->scratch_bytes) {
        free(p->scratch);
        p->scratch = malloc(bytes + 64);
        p->scratch_bytes = bytes;
    }
    return p->scratch ? p->scratch + (-(uintptr_t)p->scratch & 63) : NULL;
}
