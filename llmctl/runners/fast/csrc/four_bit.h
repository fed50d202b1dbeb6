/* The work of a first load: quantising weights to bitsandbytes' 4-bit codes, and moving codes into tiles. These are
   plain loops, which compilers vectorise. */

enum { BLOCKS_AT_ONCE = 1024 };

typedef struct {
    const four_bit_args *args;
    size_t threads;
    queue items;
} four_bit_pass;

INLINE void widen(float *out, const void *weights, format type, size_t first, const size_t count) {
    const uint16_t *halves = (const uint16_t *)weights + first;
    if (type == F32) memcpy(out, (const float *)weights + first, count * sizeof *out);
    else if (type == BF16) for (size_t i = 0; i < count; i++) out[i] = float_of((uint32_t)halves[i] << 16);
    else for (size_t i = 0; i < count; i++) out[i] = from_half(halves[i]);
}

/* Quantises one block of `count` weights. It rounds as bitsandbytes does, which multiplies a whole block by the inverse
   of its absmax, but divides a last, short block. */
INLINE void quantise_block(const four_bit_args *a, size_t index, const size_t count) {
    float x[BLOCK] = {0};
    int32_t top = 0, ranks[BLOCK] = {0};
    widen(x, a->weights, a->type, index * BLOCK, count);
    for (int i = 0; i < BLOCK; i++) { /* Sizes are compared as integers, so that a NaN is not lost. */
        int32_t size = (int32_t)(bits_of(x[i]) & 0x7fffffff);
        top = size > top ? size : top;
    }
    float absmax = float_of((uint32_t)top), divisor = absmax < 1e-38f ? 1e-38f : absmax, inverse = 1 / divisor;
    a->absmax[index] = count == BLOCK ? absmax : divisor;
    for (int i = 0; i < BLOCK; i++) x[i] = count == BLOCK ? x[i] * inverse : x[i] / divisor;
    for (int level = 0; level < 15; level++) {
        float bound = a->bounds[level];
        for (int i = 0; i < BLOCK; i++) ranks[i] += x[i] > bound;
    }
    uint8_t pairs[BLOCK / 2];
    for (int i = 0; i < BLOCK / 2; i++) pairs[i] = (uint8_t)(ranks[2 * i] << 4 | ranks[2 * i + 1]);
    for (size_t i = 0; i < whole(count, 2); i++) a->codes[index * (BLOCK / 2) + i] = a->code_pairs[pairs[i]];
}

static ISA void quantise_job(void *context, size_t thread) {
    four_bit_pass *pass = context;
    size_t size = pass->args->rows * pass->args->columns;
    (void)thread;
    for (size_t b, end; queue_take(&pass->items, pass->threads, BLOCKS_AT_ONCE, &b, &end);)
        for (; b < end; b++)
            if (b < size / BLOCK) quantise_block(pass->args, b, BLOCK);
            else quantise_block(pass->args, b, size % BLOCK);
}

/* Returns the four codes of two bytes, each in the low half of a byte of its own. */
INLINE uint32_t spread(const uint8_t *pairs) {
    uint32_t both = pairs[0] | (uint32_t)pairs[1] << 16;
    return (both >> 4 & 0x000f000f) | (both & 0x000f000f) << 8;
}

/* Moves one row's codes into its tile, and computes the row's squared length. */
static ISA void tile_row(const four_bit_args *a, size_t row) {
    size_t blocks = a->columns / BLOCK;
    const uint8_t *codes = a->codes + row * (a->columns / 2);
    uint32_t *out = a->tiles + row / TILE * (a->columns / 8) * TILE + row % TILE;
    double total = 0;
    for (size_t b = 0; b < blocks; b++) {
        float squares[4] = {0}, absmax = a->absmax[row * blocks + b];
        for (int octet = 0; octet < 8; octet++, codes += 4, out += TILE) {
            *out = spread(codes) | spread(codes + 2) << 4;
            for (int i = 0; i < 4; i++) squares[i] += a->pair_squares[codes[i]];
        }
        total += (double)(squares[0] + squares[1] + squares[2] + squares[3]) * absmax * absmax;
    }
    a->squares[row] = (float)total;
}

static ISA void tile_job(void *context, size_t thread) {
    four_bit_pass *pass = context;
    (void)thread;
    for (size_t tile, end; queue_take(&pass->items, pass->threads, TILE, &tile, &end);)
        for (size_t row = tile * TILE; row < least(end * TILE, pass->args->rows); row++) tile_row(pass->args, row);
}

static int four_bit(pool *p, const four_bit_args *a) {
    four_bit_pass pass = {a, pool_threads(p), {.count = a->tiles ? whole(a->rows, TILE) : whole(a->rows * a->columns, BLOCK)}};
    pool_run(p, a->tiles ? tile_job : quantise_job, &pass);
    return 1;
}
