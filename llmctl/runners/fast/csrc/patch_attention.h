/* Attention between an image's patches, in 16-bit integers. It has no mask and no cache.

   Each lane of a vector is one query, in both products. The softmax thus never works across lanes, and its weights
   come out as the tiles that the second product reads. The keys are taken a block at a time, and the result so far is
   rescaled whenever a block has a greater score than those before it. */

enum { TASK_QUERIES = PANEL * TILE };

/* A block's greatest weight is 2^WEIGHT_BITS, which is just under 2^15. The sizes of the integers in a column of its
   values add up to about VALUE_TOTAL, which is under 2^16. So no sum of their products passes 2^31. */
#define WEIGHT_BITS 14.99f
#define VALUE_TOTAL 65000.0f
#define LOG2_E 1.44269504f

/* One head's keys and values for KEY_BLOCK patches. */
typedef struct {
    size_t count; /* How many of those there are. */
    float *key_scales, *value_scales;
    int16_t *keys, *values;
} key_block;

INLINE key_block key_block_at(const patch_attention_args *a, size_t head, size_t index) {
    float *scales = (float *)(a->packed + (head * whole(a->patches, KEY_BLOCK) + index) * key_block_bytes(a->head_size));
    int16_t *keys = (int16_t *)(scales + KEY_BLOCK + a->head_size);
    size_t count = least(KEY_BLOCK, a->patches - index * KEY_BLOCK);
    return (key_block){count, scales, scales + KEY_BLOCK, keys, keys + KEY_BLOCK * a->head_size};
}

typedef struct {
    const patch_attention_args *args;
    size_t threads, scratch_floats;
    float *scratch; /* `scratch_floats` for each thread. */
    queue tasks;
} patch_pass;

/* Rounds up to TILE columns of a block's values, and stores each as a row. `x` is at the first of them. */
static ISA void pack_values(const key_block *block, size_t first, size_t columns, const float *x, size_t stride) {
    vec totals = v_splat(0), tops = v_splat(0);
    for (size_t key = 0; key < block->count; key++) {
        vec value = v_load_some(x + key * stride, columns), size = v_max(v_mul(value, v_splat(-1)), value);
        totals = v_add(totals, size);
        tops = v_max(tops, size);
    }
    vec scales = v_max(v_mul(tops, v_splat(1 / SHORT_LENGTH)), v_mul(totals, v_splat(1 / VALUE_TOTAL)));
    vec inverses = v_div(v_splat(1), v_max(v_splat(1e-30f), scales)), rounder = v_splat(ROUNDER);
    v_store_some(block->value_scales + first, scales, columns);
    for (size_t key = 0; key < block->count; key += 2) {
        vec even = v_load_some(x + key * stride, columns);
        vec odd = key + 1 < block->count ? v_load_some(x + (key + 1) * stride, columns) : v_splat(0);
        uint32_t pairs[TILE];
        v_store_pairs(pairs, v_add(v_mul(even, inverses), rounder), v_add(v_mul(odd, inverses), rounder));
        for (size_t i = 0; i < columns; i++) memcpy(block->values + (first + i) * KEY_BLOCK + key, pairs + i, 4);
    }
}

static ISA void pack_keys_job(void *context, size_t thread) {
    patch_pass *pass = context;
    const patch_attention_args *a = pass->args;
    size_t size = a->head_size, width = a->heads * size;
    (void)thread;
    for (size_t task, end; queue_take(&pass->tasks, pass->threads, a->heads, &task, &end);)
        for (; task < end; task++) {
            size_t head = task % a->heads, index = task / a->heads, start = index * KEY_BLOCK * width + head * size;
            key_block block = key_block_at(a, head, index);
            for (size_t key = 0; key < block.count; key++)
                block.key_scales[key] = round_to_shorts(block.keys + key * size, a->keys + start + key * width, size);
            for (size_t i = 0; i < size; i += TILE) pack_values(&block, i, least(TILE, size - i), a->values + start + i, width);
        }
}

static int pack_keys(pool *p, const patch_attention_args *a) {
    patch_pass pass = {.args = a, .threads = pool_threads(p)};
    pass.tasks.count = a->heads * whole(a->patches, KEY_BLOCK);
    pool_run(p, pack_keys_job, &pass);
    return 1;
}

/* Returns 2^x to within 4 parts in a million, for x up to 60. That is less exact than v_exp, and twice as quick. */
INLINE vec v_exp2(vec x) {
    static const float series[] = {0.0559178599f, 0.240247450f, 0.693121815f, 0.999999261f};
    x = v_max(v_splat(-60), x);
    vec rounded = v_add(x, v_splat(ROUNDER + 127));
    vec fraction = v_add(x, v_fma(rounded, v_splat(-1), v_splat(ROUNDER + 127)));
    vec sum = v_splat(0.00957009667f);
    UNROLLED for (int i = 0; i < 4; i++) sum = v_fma(sum, fraction, v_splat(series[i]));
    return v_mul(sum, v_bits_to_exponent(rounded));
}

/* The softmax so far of one tile of queries. Scores are in powers of two. */
typedef struct {
    float scales[TILE];                 /* What each query's integer scores are multiplied by. */
    float top[TILE], total[TILE];       /* The greatest score, and the weights' total in proportion to that score's. */
    float earlier[TILE], latest[TILE];  /* The factors for the result so far, and for the latest block's. */
} running_softmax;

/* Turns a block's scores for one tile of queries into a tile of integer weights, and brings `s` up to date. */
static ISA void weigh_block(running_softmax *s, const key_block *block, float *scores, uint8_t *weights) {
    vec scales = v_load(s->scales), top = v_splat(-INFINITY), rounder = v_splat(ROUNDER);
    size_t count = block->count;
    for (size_t key = 0; key < count; key++) {
        vec score = v_mul(v_mul(v_load(scores + key * TILE), v_splat(block->key_scales[key])), scales);
        v_store(scores + key * TILE, score);
        top = v_max(top, score);
    }
    if (count % 2) v_store(scores + count * TILE, v_splat(-INFINITY));
    vec minus_top = v_mul(top, v_splat(-1)), bits = v_splat(WEIGHT_BITS), total = v_splat(0);
    for (size_t key = 0; key < count; key += 2) {
        /* The top is taken off first, since a great score would swallow the last digits of `bits`. */
        vec even = v_exp2(v_add(v_add(v_load(scores + key * TILE), minus_top), bits));
        vec odd = v_exp2(v_add(v_add(v_load(scores + (key + 1) * TILE), minus_top), bits));
        total = v_add(total, v_add(even, odd));
        v_store_pairs(weights + key / 2 * PAIR_BYTES, v_add(even, rounder), v_add(odd, rounder));
    }
    vec new_top = v_max(v_load(s->top), top), minus_new_top = v_mul(new_top, v_splat(-1));
    vec earlier = v_exp2(v_add(v_load(s->top), minus_new_top)), latest = v_exp2(v_add(top, minus_new_top));
    v_store(s->total, v_fma(v_load(s->total), earlier, v_mul(total, latest)));
    v_store(s->top, new_top);
    v_store(s->earlier, earlier);
    v_store(s->latest, latest);
}

/* Adds a block's weighted values, `sums`, to the results of one tile of queries. Both are [head_size][TILE]. */
static ISA void add_block(float *results, const float *sums, const running_softmax *s, const key_block *block, size_t size) {
    vec earlier = v_load(s->earlier), latest = v_load(s->latest);
    for (size_t i = 0; i < size; i++) {
        vec added = v_mul(v_mul(v_load(sums + i * TILE), v_splat(block->value_scales[i])), latest);
        v_store(results + i * TILE, v_fma(v_load(results + i * TILE), earlier, added));
    }
}

/* Returns the floats of scratch memory that `attend_patches` needs. */
static size_t patch_scratch(size_t size) { return TASK_QUERIES * (3 * size + 2 * KEY_BLOCK); }

/* Computes one head's attention for up to TASK_QUERIES queries, from the query `first` on. */
static ISA void attend_patches(const patch_attention_args *a, size_t head, size_t first, float *scratch) {
    size_t size = a->head_size, width = a->heads * size, count = least(TASK_QUERIES, a->query_count - first);
    size_t query_bytes = tile_bytes(INT16, size), weight_bytes = tile_bytes(INT16, KEY_BLOCK);
    float *results = scratch, *sums = results + TASK_QUERIES * size, *scores = sums + TASK_QUERIES * size;
    uint8_t *queries = (uint8_t *)(scores + TASK_QUERIES * KEY_BLOCK), *weights = queries + PANEL * query_bytes;
    int16_t *rounded = (int16_t *)(weights + PANEL * weight_bytes);
    running_softmax softmaxes[PANEL];

    for (size_t q = 0; q < TASK_QUERIES; q++) { /* Spare lanes repeat the last query. */
        running_softmax *s = &softmaxes[q / TILE];
        const float *query = a->queries + (first + least(q, count - 1)) * width + head * size;
        s->scales[q % TILE] = round_to_shorts(rounded, query, size) * a->scale * LOG2_E;
        s->top[q % TILE] = -INFINITY;
        s->total[q % TILE] = 0;
        put_row(queries + q / TILE * query_bytes, q % TILE, rounded, size / 2);
    }
    memset(results, 0, TASK_QUERIES * size * sizeof *results);
    for (size_t index = 0; index < whole(a->patches, KEY_BLOCK); index++) {
        key_block block = key_block_at(a, head, index);
        multiply_shorts((short_panel){{queries, queries + query_bytes}, size / 2, block.keys, size, block.count, scores, 0});
        /* The last tile goes first, since an odd count makes each write past its own scores. */
        for (size_t r = PANEL; r--;) weigh_block(&softmaxes[r], &block, scores + r * block.count * TILE, weights + r * weight_bytes);
        multiply_shorts((short_panel){{weights, weights + weight_bytes}, whole(block.count, 2), block.values, KEY_BLOCK, size, sums, 0});
        for (size_t r = 0; r < PANEL; r++) add_block(results + r * size * TILE, sums + r * size * TILE, &softmaxes[r], &block, size);
    }
    for (size_t q = 0; q < count; q++) {
        float *out = a->out + (first + q) * width + head * size, inverse = 1 / softmaxes[q / TILE].total[q % TILE];
        for (size_t i = 0; i < size; i++) out[i] = results[(q / TILE * size + i) * TILE + q % TILE] * inverse;
    }
}

/* Tasks go head by head, so that a head's keys and values stay in the cache for all of its queries. */
static ISA void patch_attention_job(void *context, size_t thread) {
    patch_pass *pass = context;
    size_t tasks_in_head = whole(pass->args->query_count, TASK_QUERIES);
    float *scratch = pass->scratch + thread * pass->scratch_floats;
    for (size_t task, end; queue_take(&pass->tasks, pass->threads, tasks_in_head, &task, &end);)
        for (; task < end; task++) attend_patches(pass->args, task / tasks_in_head, task % tasks_in_head * TASK_QUERIES, scratch);
}

static int patch_attention(pool *p, const patch_attention_args *a) {
    patch_pass pass = {.args = a, .threads = pool_threads(p), .scratch_floats = patch_scratch(a->head_size)};
    pass.tasks.count = a->heads * whole(a->query_count, TASK_QUERIES);
    pass.scratch = pool_scratch(p, pass.threads * pass.scratch_floats * sizeof(float));
    if (!pass.scratch) return 0;
    pool_run(p, patch_attention_job, &pass);
    return 1;
}
