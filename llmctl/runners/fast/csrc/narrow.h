/* Rounds an adapter's factors to fp16, and lays them out in tiles. Every start needs this, and numpy would round one
   value at a time. */

typedef struct {
    const narrow_args *args;
    size_t threads;
    queue pieces; /* Each is BLOCK columns of a tile. */
} narrow_pass;

INLINE void narrow_piece(const narrow_args *a, size_t tile, size_t first) {
    uint16_t halves[TILE][BLOCK] = {{0}}, *out = a->tiles + (tile * a->columns + first) * TILE;
    size_t rows = least(TILE, a->rows - tile * TILE), count = least(BLOCK, a->columns - first);
    for (size_t row = 0; row < rows; row++) {
        const float *x = a->values + (tile * TILE + row) * a->columns + first;
        for (size_t i = 0; i < count; i++) halves[row][i] = to_half(x[i] * a->scale);
    }
    for (size_t i = 0; i < count; i++)
        for (size_t row = 0; row < TILE; row++) out[i * TILE + row] = halves[row][i];
}

static ISA void narrow_job(void *context, size_t thread) {
    narrow_pass *pass = context;
    size_t across = whole(pass->args->columns, BLOCK);
    (void)thread;
    for (size_t piece, end; queue_take(&pass->pieces, pass->threads, BLOCK, &piece, &end);)
        for (; piece < end; piece++) narrow_piece(pass->args, piece / across, piece % across * BLOCK);
}

static int narrow(pool *p, const narrow_args *a) {
    narrow_pass pass = {a, pool_threads(p), {.count = whole(a->rows, TILE) * whole(a->columns, BLOCK)}};
    pool_run(p, narrow_job, &pass);
    return 1;
}
