/* The operations that take each row by itself. */

enum { WORTH_THREADS = 1 << 14 }; /* With fewer values than this, one thread does all the work. */

typedef struct {
    const rows_args *args;
    size_t threads;
    queue rows;
} rows_pass;

static ISA void add_norm(float *out, const float *x, const rows_args *a) {
    float scale = rms_scale(x, a->width, a->eps);
    for (size_t i = 0; i < a->width; i++) out[i] = (out[i] + x[i] * scale * a->weight[i]) * a->scale;
}

/* Replaces each value x by limit * tanh(x / limit), using tanh(x) = 2 sigmoid(2x) - 1. */
static ISA void cap(float *out, size_t size, float limit) {
    for (size_t i = 0; i < size; i += TILE) {
        vec sigmoid = v_sigmoid(v_mul(v_load_some(out + i, size - i), v_splat(2 / limit)));
        v_store_some(out + i, v_add(v_mul(sigmoid, v_splat(2 * limit)), v_splat(-limit)), size - i);
    }
}

static ISA void rows_job(void *context, size_t thread) {
    rows_pass *pass = context;
    const rows_args *a = pass->args;
    (void)thread;
    for (size_t row, end; queue_take(&pass->rows, pass->threads, a->rows, &row, &end);)
        for (; row < end; row++) {
            float *out = a->out + row * a->width;
            if (a->operation == ADD_NORM) add_norm(out, a->x + row * a->x_stride, a);
            else if (a->operation == GATE) gate(out, out, a->x + row * a->x_stride, a->width, a->gated);
            else cap(out, a->width, a->scale);
        }
}

static int each_row(pool *p, const rows_args *a) {
    int is_alone = a->rows == 1 || a->rows * a->width < WORTH_THREADS;
    rows_pass pass = {a, is_alone ? 1 : pool_threads(p), {.count = a->rows}};
    if (is_alone) rows_job(&pass, 0);
    else pool_run(p, rows_job, &pass);
    return 1;
}
