/* The two fused operations of the fast decoder: a linear layer and attention.

   Each output value is summed by one thread in one fixed order, so it does not depend on the batch or on the number
   of threads. */
#ifndef LLMCTL_KERNELS_H
#define LLMCTL_KERNELS_H

#include <stdint.h>

#include "pool.h"

enum {
    TILE = 16,        /* Rows of a matrix that are stored interleaved, so that each is a lane of a vector. */
    BLOCK = 64,       /* Columns that share a scale. Quantised activations have a scale for each half. */
    PAGE = 64,        /* Positions in a page of the KV cache. */
    MAX_TOKENS = 128, /* Tokens in one pass over a matrix. */
    MAX_QUERIES = 32  /* Queries in one pass over the KV cache. */
};

typedef enum { F32, F16, BF16, INT8, INT4 } format;

/* Rows are padded to whole tiles. `data` is, for each tile:
     floats  [columns][TILE]
     BF16    [pairs][TILE][2]: two columns of a row side by side, padded with a zero
     INT8    [blocks][16][TILE][4]: four columns of a row side by side
     INT4    [blocks][8][TILE][4]: as INT8, with the next four columns in the high nibbles; they index `levels`
   An integer weight is worth integer * block scale * row scale, and a float one float * row scale. */
typedef struct {
    format type;
    size_t rows, columns;
    const uint8_t *data;
    const uint16_t *block_scales; /* F16 [tiles][blocks][TILE] */
    const float *row_scales, *bias; /* [tiles][TILE]; the bias may be NULL. */
    int8_t levels[16];
} matrix;

/* One adapter's update to a matrix: y = magnitude * (W x + up (down x)) + bias. */
typedef struct {
    matrix down;           /* The A matrices of the projections that were fused into W, stacked. */
    const uint8_t *up;     /* [tiles][rank][TILE], of the same type as `down`. */
    const int32_t *starts; /* For each tile, the first row of `down` that it reads; negative for none. */
    size_t rank, rows;
    const float *magnitude, *bias; /* DoRA's row factors, and a bias in place of the matrix's; either may be NULL. */
} lora;

typedef struct {
    size_t begin, end; /* Tokens. */
    const lora *update;
} span;

/* out (+)= W f(x), where f is nothing, an RMS norm, or SwiGLU over the two halves of x. */
typedef struct {
    const matrix *weights;
    const span *spans; /* In order and disjoint. */
    size_t span_count, tokens;
    const float *x, *norm;
    float eps;
    int gated, accumulate;
    float *out;
} linear_args;

/* A page is [layers][kv_heads] of keys [PAGE / TILE][width][TILE] then values [width / TILE][PAGE][TILE], where
   width is head_size in whole tiles. Both are thus tiles of a float matrix. */
typedef struct {
    uint8_t **pages;
    size_t position, tokens; /* The sequence's new tokens start at this position. */
} sequence;

/* Applies the query and key norms and RoPE, appends keys and values to the cache, and attends. */
typedef struct {
    const sequence *sequences; /* Their tokens follow each other in qkv. */
    size_t sequence_count, heads, kv_heads, head_size, layer, window; /* A window of 0 is none. */
    format type;                                                      /* Of the cache: F32 or F16. */
    float *qkv;                    /* [tokens][heads + 2 * kv_heads][head_size]; overwritten. */
    const float *rope;             /* [tokens][head_size]: cosines, then sines. */
    const float *q_norm, *k_norm;  /* Both or neither. */
    float eps;
    float *out; /* [tokens][heads][head_size] */
} attention_args;

/* One implementation for each instruction set. The operations return 0 if they could not get memory. */
typedef struct {
    const char *name;
    int (*linear)(pool *p, const linear_args *args);
    int (*attention)(pool *p, const attention_args *args);
} kernels;

/* Those that this CPU can run, best first, ending in NULL. */
const kernels *const *usable_kernels(void);

static inline size_t whole(size_t count, size_t unit) { return (count + unit - 1) / unit; }
static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t float_bytes(format type) { return type == F32 ? 4 : 2; }
static inline size_t block_bytes(format type) { return type == INT4 ? TILE * BLOCK / 2 : TILE * BLOCK; }

static inline size_t tile_bytes(format type, size_t columns) {
    if (type == BF16) columns += columns % 2;
    return type >= INT8 ? whole(columns, BLOCK) * block_bytes(type) : columns * TILE * float_bytes(type);
}

/* Of the keys, or of the values, of one head in one page. */
static inline size_t head_bytes(format type, size_t head_size) {
    return whole(head_size, TILE) * tile_bytes(type, PAGE);
}

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define HAS_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define HAS_ARM 1
#endif

/* Older compilers lack these two, and build the other sets. */
#if HAS_X86 && defined(_MSC_VER) && !defined(__clang__)
#define HAS_AVXVNNI (_MSC_VER >= 1930)
#define HAS_AVX512BF16 (_MSC_VER >= 1930)
#elif HAS_X86 && defined(__has_include)
#if __has_include(<avxvnniintrin.h>)
#define HAS_AVXVNNI 1
#endif
#if __has_include(<avx512bf16intrin.h>)
#define HAS_AVX512BF16 1
#endif
#endif

#if defined(__GNUC__) || defined(__clang__)
#define TARGET(features) __attribute__((target(features)))
#define INLINE static inline __attribute__((always_inline)) ISA
#define UNROLLED _Pragma("GCC unroll 16")
#define prefetch(address) __builtin_prefetch((const void *)(address))
#else
#define TARGET(features)
#define INLINE static __forceinline
#define UNROLLED
#if HAS_X86
#define prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define prefetch(address) __prefetch((const void *)(address))
#endif
#endif

#endif
