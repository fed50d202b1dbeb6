/* Prints how many GB a second this many threads can read from memory: the ceiling for decoding one stream.
   It takes the best of several ways of reading, so that the ceiling is not set too low. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t line __attribute__((vector_size(64)));

int main(int argc, char **argv) {
    const size_t lines = (size_t)1 << 24; /* 1 GiB */
    const int threads = argc > 1 ? atoi(argv[1]) : 1;
    line *memory = aligned_alloc(1 << 21, lines * sizeof *memory);
    if (!memory) return 1;
#ifdef MADV_HUGEPAGE
    madvise(memory, lines * sizeof *memory, MADV_HUGEPAGE);
#endif
    memset(memory, 1, lines * sizeof *memory);
    double best = 0;
    uint64_t total = 0;
    for (int round = 0; round < 12; round++) {
        const size_t streams = (size_t)1 << round % 3, ahead = round % 2 * 32, length = lines / threads / streams;
        double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : total)
        {
            const line *own = memory + omp_get_thread_num() * streams * length;
            for (size_t i = 0; i < length; i++)
                for (size_t s = 0; s < streams; s++) {
                    if (ahead) __builtin_prefetch(own + s * length + i + ahead);
                    total += own[s * length + i][0]; /* One word brings its whole line in. */
                }
        }
        double rate = lines * sizeof *memory / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    printf("%.2f\n", best);
    return total == 0;
}
