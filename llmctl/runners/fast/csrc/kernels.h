/* The operations of the fast decoder: their arguments, and the memory layouts that they read.

   Each operation is written once, in a header such as linear.h, over a vector type. Each instruction set's .c file
   defines that type and then includes operations.h, which compiles them all. select.c lists the sets that a CPU can
   run, and module.c makes them callable from Python.

   Each output value is summed by one thread in one fixed order, so it does not depend on the batch or on the number
   of threads. */
#ifndef LLMCTL_KERNELS_H
#define LLMCTL_KERNELS_H

#include <stdint.h>

#include "pool.h"

enum {
    TILE = 16,        /* Rows of a matrix that are stored interleaved, so that each is a lane of a vector. */
    BLOCK = 64,       /* Columns that share a scale. Quantised activations have a scale for each half, or more. */
    PAGE = 64,        /* Positions in a page of the KV cache. */
    MAX_TOKENS = 128, /* Tokens in one pass over a matrix. */
    MAX_QUERIES = 32, /* Queries in one pass over the KV cache. */
    KEY_BLOCK = 128,  /* Patches of an image whose keys and values are packed together. */
    LOGIT_BLOCK = 256 /* Logits whose weights the sampler sums together. It is BLOCK in logit_row.py. */
};

typedef enum { F32, F16, BF16, INT8, INT4, INT16 } format;

/* A weight matrix. Its rows are padded to whole tiles, and `data` holds, for each tile:
     floats  [columns][TILE]
     BF16    [pairs][TILE][2]: two columns of a row side by side, padded with a zero
     INT8    [blocks][16][TILE][4]: four columns of a row side by side
     INT4    [blocks][8][TILE][4]: as INT8, with the next four columns in the high nibbles; they index `levels`
     INT16   as BF16
   An INT8 or INT4 weight is worth integer * block scale * row scale. Any other is worth its value * row scale. */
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

/* A run of tokens that use the same adapter. */
typedef struct {
    size_t begin, end; /* The tokens are [begin, end). */
    const lora *update;
} span;

/* GELU is the approximation by tanh. Only the ACTIVATE operation takes EXACT_GELU. */
typedef enum { UNGATED, SILU, GELU, EXACT_GELU } activation;

/* The linear operation: out = W f(x), or out += W f(x) with `accumulate`. f is the identity, an RMS norm, or
   gated(first half of x) * second half. */
typedef struct {
    const matrix *weights;
    const span *spans; /* In order and disjoint. */
    size_t span_count, tokens;
    const float *x, *norm;
    float eps;
    activation gated;
    int accumulate;
    float *out;
} linear_args;

/* One sequence of a step, with its pages of the KV cache. A layer's part of a page is [kv_heads] of keys [PAGE /
   TILE][width][TILE] then values [width / TILE][PAGE][TILE], where width is head_size rounded up to whole tiles. Keys
   and values are thus both tiles of a float matrix. */
typedef struct {
    uint8_t **pages;         /* They start at the first page that the new tokens see. */
    size_t position, tokens; /* The new tokens start at this position. */
    int sees_ahead;          /* Each new token also sees the later ones, as an image's may. */
} sequence;

/* Applies the head norms and RoPE, appends keys and values to the cache, and attends. models/blocks.py says more. */
typedef struct {
    const sequence *sequences; /* Their tokens follow each other in qkv. */
    size_t sequence_count, window; /* A window of 0 means full attention. */
    format type;                   /* The cache's type: F32 or F16. */
    size_t offset;                 /* Where the layer starts in a page, in bytes. */
    size_t heads, kv_heads, head_size, rope_size;
    size_t projected; /* 3 for queries, keys and values; 2 if the keys are the values; 1 if the cache has both. */
    int gated, normalises_values;
    const float *q_norm, *k_norm; /* Either may be NULL. */
    float eps, score_cap;         /* A cap of 0 is none. */
    const float *rope;   /* [tokens][rope_size]: cosines, then sines. */
    const float *scales; /* [tokens]: the factor for each token's attention scores. */
    float *qkv;          /* [tokens][qkv_width]; overwritten. */
    float *out;          /* [tokens][heads][head_size] */
} attention_args;

/* A run of one sequence's tokens, which reads the state `from` and writes the state `to`. The two may be the same
   memory. A layer's part of a state is [value_heads][value_size / TILE][key_size][TILE], and then the convolution's
   last inputs, [taps - 1][channels]. */
typedef struct {
    size_t first, tokens;
    const float *from;
    float *to;
} segment;

/* All of Gated DeltaNet between its projections, as models/blocks.py describes it. */
typedef struct {
    const segment *segments;
    size_t segment_count, offset; /* `offset` is where the layer starts in a state, in floats. */
    size_t key_heads, value_heads, key_size, value_size, taps; /* The key size is even. */
    const float *convolution;                                  /* [taps][channels] */
    const float *decay, *decay_bias, *norm;
    float eps;
    const float *qkvz, *gates; /* [tokens][channels + value_heads * value_size] and [tokens][2][value_heads] */
    float *out;                /* [tokens][value_heads][value_size] */
} delta_net_args;

/* All of a gated short convolution between its projections: out = c * convolution(b * x). A layer's part of a state is
   the last products b * x, [taps - 1][channels], oldest first. */
typedef struct {
    const segment *segments;
    size_t segment_count, offset; /* `offset` is where the layer starts in a state, in floats. */
    size_t taps, channels;        /* There are at least two taps. */
    const float *weights;         /* [taps][channels] */
    const float *bcx;             /* [tokens][3][channels] */
    float *out;                   /* [tokens][channels] */
} short_convolution_args;

/* Changes each row of out.
     ADD_NORM  (out + the RMS norm of x) * scale
     GATE      gated(out) * x
     CAP       scale * tanh(out / scale)
     NORM      the RMS norm of x or, if there is a bias, its layer norm
     ACTIVATE  gated(out)
     ROTATE    out with RoPE on each head. A row of x is as wide as a head, and has `half` cosines and then `half` sines
               for each of the head's sections. */
typedef struct {
    enum { ADD_NORM, GATE, CAP, NORM, ACTIVATE, ROTATE } operation;
    size_t rows, width, x_stride;
    float *out;
    const float *x, *weight;
    float eps, scale;
    activation gated;
    const float *bias;
    size_t half;
} rows_args;

/* The two steps of packing a 4-bit matrix. If `tiles` is NULL, it quantises `weights` into `codes` and `absmax`, as
   FourBit in checkpoint.py has them. Otherwise it reads `codes` and `absmax`, and writes `tiles` and `squares`. */
typedef struct {
    size_t rows, columns;
    uint8_t *codes;
    float *absmax;
    format type; /* The weights' type: F32, F16 or BF16. */
    const void *weights;
    const float *bounds;       /* [15]: the midpoints between the levels, in rising order. */
    const uint8_t *code_pairs; /* [256]: the byte for two levels, given their places in that order. */
    uint32_t *tiles;           /* An INT4 matrix's data. The columns are whole blocks. */
    const float *pair_squares; /* [256]: the squares of a byte's two levels, summed. */
    float *squares;            /* [rows]: each row's squared length. */
} four_bit_args;

/* Rounds a matrix of F32, F16 or BF16 to the data and the block scales of an INT4 one. */
typedef struct {
    const matrix *floats;
    uint8_t *codes;
    uint16_t *block_scales;
} coarsen_args;

/* Scales a LoRA's factor, rounds it to fp16, and lays it out as an F16 matrix's data. */
typedef struct {
    size_t rows, columns;
    const float *values;
    float scale;
    uint16_t *tiles;
} narrow_args;

/* Rounds a matrix of floats to an INT16 one. */
typedef struct {
    size_t rows, columns;
    format type; /* The weights' type: F32, F16 or BF16. */
    const void *weights;
    uint8_t *tiles;
    float *row_scales, *squares; /* [tiles][TILE]. `squares` gets each row's squared length. */
} pack_shorts_args;

/* Attention in which every query sees every patch. `pack_keys` makes `packed` of `keys` and `values`, and
   `patch_attention` reads that and `queries`. For each head and each KEY_BLOCK patches, `packed` holds floats that
   scale [KEY_BLOCK] keys and [head_size] columns of values, and then the 16-bit integers of the keys, [KEY_BLOCK]
   [head_size], and of the values, [head_size][KEY_BLOCK]. */
typedef struct {
    size_t heads, head_size, patches; /* The head size is even. */
    uint8_t *packed;
    const float *keys, *values; /* [patches][heads][head_size] */
    size_t query_count;
    const float *queries; /* [query_count][heads][head_size] */
    float scale;          /* The factor for the scores. */
    float *out;           /* As `queries`, which it may be. */
} patch_attention_args;

/* Sums exp((logit - peak) / temperature) over the logits that are above `floor`, for each LOGIT_BLOCK of them. */
typedef struct {
    size_t count;
    const float *logits; /* Each is finite, or minus infinity. */
    float peak, temperature, floor;
    float *masses;
} block_masses_args;

/* One implementation for each instruction set. The operations return 0 if they could not get memory. */
typedef struct {
    const char *name;
    int (*linear)(pool *p, const linear_args *args);
    int (*attention)(pool *p, const attention_args *args);
    int (*delta_net)(pool *p, const delta_net_args *args);
    int (*each_row)(pool *p, const rows_args *args);
    int (*four_bit)(pool *p, const four_bit_args *args);
    int (*coarsen)(pool *p, const coarsen_args *args);
    int (*narrow)(pool *p, const narrow_args *args);
    int (*pack_shorts)(pool *p, const pack_shorts_args *args);
    int (*pack_keys)(pool *p, const patch_attention_args *args);
    int (*patch_attention)(pool *p, const patch_attention_args *args);
    int (*short_convolution)(pool *p, const short_convolution_args *args);
    int (*block_masses)(pool *p, const block_masses_args *args);
} kernels;

/* Returns the instruction sets that this CPU can run, best first. The list ends in NULL. */
const kernels *const *usable_kernels(void);

/* Returns how many units hold `count` items: count / unit, rounded up. */
static inline size_t whole(size_t count, size_t unit) { return (count + unit - 1) / unit; }
static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t float_bytes(format type) { return type == F32 ? 4 : 2; }
static inline int has_blocks(format type) { return type == INT8 || type == INT4; }
static inline size_t block_bytes(format type) { return type == INT4 ? TILE * BLOCK / 2 : TILE * BLOCK; }

static inline size_t tile_bytes(format type, size_t columns) {
    if (type == BF16 || type == INT16) columns += columns % 2;
    return has_blocks(type) ? whole(columns, BLOCK) * block_bytes(type) : columns * TILE * float_bytes(type);
}

/* Returns the bytes that one head's keys take in one page. Its values take as many. */
static inline size_t head_bytes(format type, size_t head_size) {
    return whole(head_size, TILE) * tile_bytes(type, PAGE);
}

/* Returns the bytes that one head's keys and values take for KEY_BLOCK patches. */
static inline size_t key_block_bytes(size_t head_size) { return (KEY_BLOCK + head_size + KEY_BLOCK * head_size) * 4; }

/* Returns the first position that the token at `position` sees. */
static inline size_t window_start(size_t window, size_t position) { return window && position >= window ? position + 1 - window : 0; }

/* A token's row of qkv holds its query heads, each followed by its gates if it has any, and then its keys and
   values. */
static inline size_t query_stride(const attention_args *a) { return a->head_size * (a->gated ? 2 : 1); }
static inline size_t qkv_width(const attention_args *a) {
    return a->heads * query_stride(a) + (a->projected - 1) * a->kv_heads * a->head_size;
}

/* Gated DeltaNet's sizes, in floats: the convolution's channels, a token's row of qkvz, a layer's state matrices, and a
   layer's whole part of a state. */
static inline size_t delta_channels(const delta_net_args *a) { return 2 * a->key_heads * a->key_size + a->value_heads * a->value_size; }
static inline size_t qkvz_width(const delta_net_args *a) { return delta_channels(a) + a->value_heads * a->value_size; }
static inline size_t delta_matrices(const delta_net_args *a) { return a->value_heads * whole(a->value_size, TILE) * a->key_size * TILE; }
static inline size_t delta_state(const delta_net_args *a) { return delta_matrices(a) + (a->taps - 1) * delta_channels(a); }

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define HAS_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define HAS_ARM 1
#endif

/* Older compilers lack AVX-VNNI and AVX-512 BF16, and build only the other instruction sets. */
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
#ifdef __clang__ /* Given a count, Clang unrolls before it inlines, when the loop's own count is not yet a constant. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define prefetch(address) __builtin_prefetch((const void *)(address))
#define prefetch_far(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#define TARGET(features)
#define INLINE static __forceinline
#define UNROLLED
#define ROLLED
#if HAS_X86
#define prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#define prefetch_far(address) _mm_prefetch((const char *)(address), _MM_HINT_T1)
#else
#define prefetch(address) __prefetch((const void *)(address))
#define prefetch_far prefetch
#endif
#endif

#endif
