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

static ISA void layer_norm(float *out, const float *x, const rows_args *a) {
    vec sums = v_splat(0);
    for (size_t i = 0; i < a->width; i += TILE) sums = v_add(sums, v_load_some(x + i, a->width - i));
    float mean = v_sum(sums) / (float)a->width;
    for (size_t i = 0; i < a->width; i++) out[i] = x[i] - mean;
    float scale = rms_scale(out, a->width, a->eps);
    for (size_t i = 0; i < a->width; i++) out[i] = out[i] * scale * a->weight[i] + a->bias[i];
}

/* Returns max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2, with erfc as Abramowitz and Stegun's formula 7.1.26 gives it. */
INLINE vec v_exact_gelu(vec x) {
    static const float series[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec size = v_max(v_mul(x, v_splat(-1)), x), sum = v_splat(0);
    vec t = v_div(v_splat(1), v_add(v_splat(1), v_mul(size, v_splat(0.3275911f * 0.70710678f))));
    for (int i = 0; i < 5; i++) sum = v_mul(v_add(sum, v_splat(series[i])), t);
    vec tail = v_mul(sum, v_exp(v_mul(v_mul(x, x), v_splat(-0.5f))));
    return v_add(v_max(v_splat(0), x), v_mul(v_mul(size, tail), v_splat(-0.5f)));
}

static ISA void activate(float *out, size_t size, activation kind) {
    for (size_t i = 0; i < size; i += TILE) {
        vec x = v_load_some(out + i, size - i);
        v_store_some(out + i, kind == EXACT_GELU ? v_exact_gelu(x) : v_activate(x, kind), size - i);
    }
}

static ISA void rotate_heads(float *out, const float *rope, const rows_args *a) {
    for (size_t head = 0; head < a->width; head += a->x_stride)
        for (size_t section = 0; section < a->x_stride; section += 2 * a->half) rotate(out + head + section, rope + section, a->half);
}

static ISA void change_row(const rows_args *a, size_t row) {
    float *out = a->out + row * a->width;
    const float *x = a->x ? a->x + row * a->x_stride : NULL;
    switch (a->operation) {
    case ADD_NORM: add_norm(out, x, a); break;
    case GATE: gate(out, out, x, a->width, a->gated); break;
    case CAP: cap(out, a->width, a->scale); break;
    case ACTIVATE: activate(out, a->width, a->gated); break;
    case ROTATE: rotate_heads(out, x, a); break;
    case NORM:
        if (a->bias) layer_norm(out, x, a);
        else rms_norm(out, x, a->weight, a->width, a->eps);
    }
}

static ISA void rows_job(void *context, size_t thread) {
    rows_pass *pass = context;
    const rows_args *a = pass->args;
    (void)thread;
    for (size_t row, end; queue_take(&pass->rows, pass->threads, a->rows, &row, &end);)
        for (; row < end; row++) change_row(a, row);
}

static int each_row(pool *p, const rows_args *a) {
    int is_alone = a->rows == 1 || a->rows * a->width < WORTH_THREADS;
    rows_pass pass = {a, is_alone ? 1 : pool_threads(p), {.count = a->rows}};
    if (is_alone) rows_job(&pass, 0);
    else pool_run(p, rows_job, &pass);
    return 1;
}
