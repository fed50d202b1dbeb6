/* The sampler's pass over a row of logits. numpy's exponentials would take a few percent of a step. */

typedef struct {
    const block_masses_args *args;
    size_t threads;
    queue blocks;
} block_masses_pass;

/* Returns the summed weight of those of `count` logits that are above the floor. */
INLINE float block_mass(const block_masses_args *a, const float *logits, size_t count) {
    float is_kept[LOGIT_BLOCK];
    int keeps_any = 0;
    for (size_t i = 0; i < count; i++) {
        is_kept[i] = logits[i] > a->floor ? 1.0f : 0.0f;
        keeps_any |= logits[i] > a->floor;
    }
    if (!keeps_any) return 0;

    vec mass = v_splat(0), shift = v_splat(-a->peak), factor = v_splat(1 / a->temperature);
    for (size_t i = 0; i < count; i += TILE) {
        vec weights = v_exp(v_mul(v_add(v_load_some(logits + i, count - i), shift), factor));
        mass = v_add(mass, v_mul(weights, v_load_some(is_kept + i, count - i)));
    }
    return v_sum(mass);
}

static ISA void block_masses_job(void *context, size_t thread) {
    block_masses_pass *pass = context;
    const block_masses_args a = *pass->args;
    (void)thread;
    for (size_t block, end; queue_take(&pass->blocks, pass->threads, pass->blocks.count, &block, &end);)
        for (; block < end; block++) {
            const float *logits = a.logits + block * LOGIT_BLOCK;
            size_t left = a.count - block * LOGIT_BLOCK;
            /* A whole block's count is a constant, which gives it loops with no checks. */
            a.masses[block] = left >= LOGIT_BLOCK ? block_mass(&a, logits, LOGIT_BLOCK) : block_mass(&a, logits, left);
        }
}

static int block_masses(pool *p, const block_masses_args *a) {
    int is_alone = a->count < WORTH_THREADS;
    block_masses_pass pass = {a, is_alone ? 1 : pool_threads(p), {.count = whole(a->count, LOGIT_BLOCK)}};
    if (is_alone) block_masses_job(&pass, 0);
    else pool_run(p, block_masses_job, &pass);
    return 1;
}
