/* Products of 16-bit integers, for vision towers. An x86 CPU does these twice as fast as products of floats.

   Each of the two vectors is scaled to the length SHORT_LENGTH, so that their product cannot pass 2^30, and needs no
   blocks. For a vector of a few thousand values, that rounds less than bf16 does.

   The including file defines:
     ivec, i_zero, i_to_floats  TILE sums of 32 bits
     short_pairs, load_pairs    two columns of a tile
     i_dot                      returns sums + a tile's two columns times the two integers at an address
     v_store_pairs              stores the low 16 bits of each lane of two vectors side by side
     SHORT_TILES, SHORT_GROUP   how many tiles, by how many tokens, have room for their sums in its registers */

#define SHORT_LENGTH 32000.0f /* A little under the largest integer, since rounding may lengthen a vector. */

enum {
    SHORT_SLICE = 384,  /* So many pairs of a tile stay in the L1 cache. */
    SHORTS_AHEAD = 4096 /* How many bytes ahead a tile is prefetched. */
};

/* Multiplies floats by `factor`, and rounds them. This is a plain loop, which compilers vectorise. */
INLINE void round_scaled(int16_t *out, const float *x, size_t size, float factor) {
    for (size_t i = 0; i < size; i++) out[i] = (int16_t)(bits_of(x[i] * factor + ROUNDER) & 0xffff);
}

INLINE float inverse_of(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

/* Rounds a vector to 16-bit integers, and returns what 1 then stands for. A NaN spoils that, and so is not lost. */
static ISA float round_to_shorts(int16_t *out, const float *x, size_t size) {
    float scale = sqrtf(sum_of_squares(x, size)) / SHORT_LENGTH;
    round_scaled(out, x, size, inverse_of(scale));
    return scale;
}

/* Makes one row of a tile from `pairs` pairs of integers. */
INLINE void put_row(uint8_t *tile, size_t row, const int16_t *values, size_t pairs) {
    for (size_t k = 0; k < pairs; k++) memcpy(tile + k * PAIR_BYTES + row * 4, values + 2 * k, 4);
}

/* The product of a panel, which is PANEL tiles: sums[tile][t][0..TILE) = the tile's columns times x[t]. */
typedef struct {
    const uint8_t *tiles[PANEL];
    size_t pairs;
    const int16_t *x;
    size_t x_stride, tokens;
    float *sums;
    int adds; /* Whether to add to the sums. */
} short_panel;

/* Multiplies SHORT_TILES of the panel's tiles by `count` tokens, from the token `first` on. */
INLINE void short_group(const short_panel *p, size_t first_tile, size_t first, const int count) {
    const int16_t *x = p->x + first * p->x_stride;
    ivec sums[SHORT_TILES][SHORT_GROUP];
    UNROLLED for (int r = 0; r < SHORT_TILES; r++)
        UNROLLED for (int t = 0; t < count; t++) sums[r][t] = i_zero();
    size_t k = 0;
    do {
        short_pairs w[SHORT_TILES];
        UNROLLED for (int r = 0; r < SHORT_TILES; r++) {
            const uint8_t *pairs = p->tiles[first_tile + r] + k * PAIR_BYTES;
            prefetch_far((uintptr_t)pairs + SHORTS_AHEAD);
            w[r] = load_pairs(pairs);
        }
        UNROLLED for (int t = 0; t < count; t++)
            UNROLLED for (int r = 0; r < SHORT_TILES; r++) sums[r][t] = i_dot(w[r], x + t * p->x_stride + 2 * k, sums[r][t]);
    } while (++k < p->pairs);
    UNROLLED for (int r = 0; r < SHORT_TILES; r++)
        UNROLLED for (int t = 0; t < count; t++) {
            float *out = p->sums + ((first_tile + r) * p->tokens + first + t) * TILE;
            vec sum = i_to_floats(sums[r][t]);
            v_store(out, p->adds ? v_add(sum, v_load(out)) : sum);
        }
}

/* Multiplies a panel by every token. The count is a constant in each call, so that the sums stay in registers. */
static ISA void multiply_shorts(short_panel p) {
    for (size_t tile = 0; tile < PANEL; tile += SHORT_TILES) {
        size_t t = 0;
        for (; t + SHORT_GROUP <= p.tokens; t += SHORT_GROUP) short_group(&p, tile, t, SHORT_GROUP);
        if (SHORT_GROUP > 4 && t + 4 <= p.tokens) short_group(&p, tile, t, 4), t += 4;
        if (t + 2 <= p.tokens) short_group(&p, tile, t, 2), t += 2;
        if (t < p.tokens) short_group(&p, tile, t, 1);
    }
}

/* Multiplies a wide panel by every token, a slice of its columns at a time. */
static ISA void multiply_shorts_in_slices(short_panel p) {
    for (size_t left = p.pairs, slices = whole(left, SHORT_SLICE); slices; left -= p.pairs, slices--) {
        p.pairs = whole(left, slices);
        multiply_shorts(p);
        for (int r = 0; r < PANEL; r++) p.tiles[r] += p.pairs * PAIR_BYTES;
        p.x += 2 * p.pairs;
        p.adds = 1;
    }
}

/* The operation that makes an INT16 matrix. */
typedef struct {
    const pack_shorts_args *args;
    size_t threads, stride;
    float *scratch; /* For each thread: `stride` floats, and then room for as many integers. */
    queue tiles;
} pack_shorts_pass;

static ISA void pack_shorts_job(void *context, size_t thread) {
    pack_shorts_pass *pass = context;
    const pack_shorts_args *a = pass->args;
    float *values = pass->scratch + thread * 2 * pass->stride;
    int16_t *rounded = (int16_t *)(values + pass->stride);
    size_t bytes = tile_bytes(INT16, a->columns);
    rounded[a->columns] = 0; /* The partner of an odd last column. */
    for (size_t tile, end; queue_take(&pass->tiles, pass->threads, 1, &tile, &end);)
        for (size_t row = tile * TILE; row < end * TILE; row++) {
            if (row < a->rows) widen(values, a->weights, a->type, row * a->columns, a->columns);
            else memset(values, 0, a->columns * sizeof *values);
            a->row_scales[row] = round_to_shorts(rounded, values, a->columns);
            a->squares[row] = sum_of_squares(values, a->columns);
            put_row(a->tiles + tile * bytes, row % TILE, rounded, bytes / PAIR_BYTES);
        }
}

static int pack_shorts(pool *p, const pack_shorts_args *a) {
    pack_shorts_pass pass = {.args = a, .threads = pool_threads(p), .stride = whole(a->columns, TILE) * TILE};
    pass.tiles.count = whole(a->rows, TILE);
    pass.scratch = pool_scratch(p, pass.threads * 2 * pass.stride * sizeof(float));
    if (!pass.scratch) return 0;
    pool_run(p, pack_shorts_job, &pass);
    return 1;
}
