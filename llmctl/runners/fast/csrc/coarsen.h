/* Rounds a matrix of floats to an INT4 one, for the draft model. It goes from tile to tile, so it takes little longer
   than reading the matrix. These are plain loops, which compilers vectorise.

   A block is divided by its largest weight, sign and all, which puts that weight at -1. A weight x then gets the code
   8 + 12 x - 4 x |x|, rounded, so that the levels lie closest where weights are commonest. DRAFT_LEVELS in tiles.py
   has what the codes stand for. */

typedef struct {
    const coarsen_args *args;
    size_t threads;
    queue tiles;
} coarsen_pass;

/* Widens `count` columns of a tile to floats, from the column `first` on, which is even. The rest are zeros. */
INLINE void widen_columns(float x[BLOCK][TILE], const uint8_t *tile, format type, size_t first, size_t count) {
    const uint8_t *columns = tile + first * TILE * float_bytes(type);
    if (count < BLOCK) memset(x, 0, BLOCK * sizeof *x);
    if (type == F32) memcpy(x, columns, count * sizeof *x);
    for (size_t c = 0; type == F16 && c < count; c++) v_store(x[c], v_load_f16(columns + c * TILE * 2));
    for (size_t c = 0; type == BF16 && c < count; c += 2) {
        uint32_t pairs[TILE];
        memcpy(pairs, columns + c * TILE * 2, sizeof pairs);
        prefetch_far((uintptr_t)columns + c * TILE * 2 + WEIGHTS_AHEAD);
        for (int row = 0; row < TILE; row++) x[c][row] = float_of(pairs[row] << 16);
        for (int row = 0; row < TILE; row++) x[c + 1][row] = float_of(pairs[row] & 0xffff0000);
    }
}

/* Writes each row's scale for a block, and returns the inverses. */
INLINE vec scale_block(float x[BLOCK][TILE], uint16_t *scales) {
    vec highest = v_splat(0), lowest = v_splat(0);
    for (int c = 0; c < BLOCK; c++) {
        highest = v_max(highest, v_load(x[c]));
        lowest = v_min(lowest, v_load(x[c]));
    }
    float highs[TILE], lows[TILE], inverses[TILE];
    v_store(highs, highest);
    v_store(lows, lowest);
    for (int row = 0; row < TILE; row++) {
        float scale = highs[row] > -lows[row] ? -highs[row] : -lows[row];
        scales[row] = to_half(scale);
        inverses[row] = fabsf(scale) > 1e-30f ? 1 / scale : 0;
    }
    return v_load(inverses);
}

/* Writes the codes of a block's weights, given the inverse of each row's scale. */
INLINE void code_block(float x[BLOCK][TILE], vec inverses, uint8_t *codes) {
    for (int octet = 0; octet < BLOCK / 8; octet++) {
        uint32_t words[TILE] = {0};
        UNROLLED for (int c = 0; c < 8; c++) {
            vec scaled = v_mul(v_load(x[octet * 8 + c]), inverses);
            vec size = v_max(scaled, v_mul(scaled, v_splat(-1)));
            vec offset = v_mul(scaled, v_add(v_splat(12), v_mul(size, v_splat(-4))));
            float rounded[TILE];
            v_store(rounded, v_add(v_min(offset, v_splat(7)), v_splat(ROUNDER + 8)));
            for (int row = 0; row < TILE; row++) words[row] |= (bits_of(rounded[row]) & 15) << (c % 4 * 8 + c / 4 * 4);
        }
        memcpy(codes + octet * sizeof words, words, sizeof words);
    }
}

static ISA void coarsen_job(void *context, size_t thread) {
    coarsen_pass *pass = context;
    const coarsen_args *a = pass->args;
    const matrix *m = a->floats;
    size_t blocks = whole(m->columns, BLOCK);
    float x[BLOCK][TILE];
    (void)thread;
    for (size_t tile, end; queue_take(&pass->tiles, pass->threads, TILE, &tile, &end);)
        for (; tile < end; tile++)
            for (size_t b = 0; b < blocks; b++) {
                const uint8_t *data = m->data + tile * tile_bytes(m->type, m->columns);
                size_t index = tile * blocks + b;
                widen_columns(x, data, m->type, b * BLOCK, least(BLOCK, m->columns - b * BLOCK));
                code_block(x, scale_block(x, a->block_scales + index * TILE), a->codes + index * block_bytes(INT4));
            }
}

static int coarsen(pool *p, const coarsen_args *a) {
    coarsen_pass pass = {a, pool_threads(p), {.count = whole(a->floats->rows, TILE)}};
    pool_run(p, coarsen_job, &pass);
    return 1;
}
