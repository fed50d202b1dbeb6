/* A thread pool for jobs that last microseconds, and the queue that its threads share work through. */
#ifndef LLMCTL_POOL_H
#define LLMCTL_POOL_H

#include <stddef.h>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
typedef volatile long counter;
#define counter_add(c, n) _InterlockedExchangeAdd((c), (long)(n))
#if defined(_M_ARM64)
#define counter_get(c) ((long)__ldar32((volatile unsigned __int32 *)(c)))
#else
#define counter_get(c) (*(c))
#endif
#else
typedef long counter;
#define counter_add(c, n) __atomic_fetch_add((c), (long)(n), __ATOMIC_SEQ_CST)
#define counter_get(c) __atomic_load_n((c), __ATOMIC_SEQ_CST)
#endif

typedef struct pool pool;
typedef void (*pool_job)(void *context, size_t thread);

pool *pool_new(size_t threads);
void pool_free(pool *p);
size_t pool_threads(const pool *p);

/* Runs the job on the calling thread, and on each worker that arrives before the caller has finished it. Returns when
   all have left the job. A job must therefore take its work from queues. In return, a worker that the system has
   descheduled before it arrives delays nobody. */
void pool_run(pool *p, pool_job job, void *context);

/* Returns memory that is aligned to 64 bytes and lasts until the next call, or NULL if there is not enough. */
void *pool_scratch(pool *p, size_t bytes);

/* Spins until the counter has this value. */
void counter_wait(counter *c, long value);

/* Hands out the items [0, count) to threads. */
typedef struct {
    counter next;
    size_t count;
    char own_cache_line[64];
} queue;

/* Takes up to `most` items as [*begin, *end), or returns 0 if none is left. Runs start long, which keeps memory
   streaming, and end short, so that the threads finish together. */
static inline int queue_take(queue *q, size_t threads, size_t most, size_t *begin, size_t *end) {
    size_t seen = (size_t)counter_get(&q->next);
    if (seen >= q->count) return 0;
    size_t run = (q->count - seen) / (2 * threads) + 1;
    if (run > most) run = most;
    *begin = (size_t)counter_add(&q->next, run);
    *end = *begin + run < q->count ? *begin + run : q->count;
    return *begin < q->count;
}

#endif
