/* The attention operation. Keys and values are stored as float tiles, so both of its products are float_tile. */

typedef struct {
    const attention_args *args;
    size_t threads;
    size_t queries; /* How many one task takes. A token has a query for each head that shares the task's KV head. */
    float *scratch; /* For each thread: [queries][score_stride] scores, then [queries][width] queries or outputs. */
    size_t score_stride, width;
    queue to_store, to_attend;
} attention_pass;

/* Returns a KV head's keys in the page that holds `position`. */
static uint8_t *keys_at(const attention_args *a, const sequence *s, size_t kv_head, size_t position) {
    uint8_t *page = s->pages[position / PAGE - window_start(a->window, s->position) / PAGE];
    return page + a->offset + kv_head * 2 * head_bytes(a->type, a->head_size);
}

static uint8_t *values_at(const attention_args *a, const sequence *s, size_t kv_head, size_t position) {
    return keys_at(a, s, kv_head, position) + head_bytes(a->type, a->head_size);
}

/* Applies RoPE to a head in place. `rope` holds `half` cosines, and then `half` sines. */
static ISA void rotate(float *head, const float *rope, size_t half) {
    for (size_t i = 0; i < half; i++) {
        float first = head[i], second = head[half + i];
        head[i] = first * rope[i] - second * rope[half + i];
        head[half + i] = second * rope[i] + first * rope[half + i];
    }
}

INLINE void put(uint8_t *array, format type, size_t index, float value) {
    if (type == F32) ((float *)array)[index] = value;
    else ((uint16_t *)array)[index] = to_half(value);
}

static ISA void norm_and_rotate(const attention_args *a, float *head, const float *norm, size_t token) {
    if (norm) rms_norm(head, head, norm, a->head_size, a->eps);
    rotate(head, a->rope + token * a->rope_size, a->rope_size / 2);
}

/* Normalises and rotates one token's queries and keys, and writes its keys and values to the cache. */
static ISA void store_token(const attention_pass *pass, size_t token) {
    const attention_args *a = pass->args;
    size_t size = a->head_size, in_sequence = token;
    const sequence *s = a->sequences;
    while (in_sequence >= s->tokens) in_sequence -= s++->tokens;
    float *queries = a->qkv + token * qkv_width(a);
    for (size_t h = 0; h < a->heads; h++) norm_and_rotate(a, queries + h * query_stride(a), a->q_norm, token);
    size_t position = s->position + in_sequence, slot = position % PAGE;
    for (size_t h = 0; a->projected > 1 && h < a->kv_heads; h++) {
        float *key = queries + a->heads * query_stride(a) + h * size;
        const float *value = key + (a->projected - 2) * a->kv_heads * size;
        uint8_t *keys = keys_at(a, s, h, position), *values = values_at(a, s, h, position);
        float scale = a->normalises_values ? rms_scale(value, size, a->eps) : 1;
        for (size_t i = 0; i < size; i++) put(values, a->type, (i / TILE * PAGE + slot) * TILE + i % TILE, value[i] * scale);
        norm_and_rotate(a, key, a->k_norm, token); /* Only now, since it may be the value. */
        for (size_t i = 0; i < size; i++) put(keys, a->type, (slot / TILE * pass->width + i) * TILE + slot % TILE, key[i]);
    }
}

static ISA void store_job(void *context, size_t thread) {
    attention_pass *pass = context;
    (void)thread;
    for (size_t t, end; queue_take(&pass->to_store, pass->threads, MAX_TOKENS, &t, &end);)
        for (; t < end; t++) store_token(pass, t);
}

static const float *query_at(const attention_args *a, size_t token, size_t head) {
    return a->qkv + token * qkv_width(a) + head * query_stride(a);
}

static void fill_outside(float *row, size_t begin, size_t end, size_t size, float value) {
    for (size_t i = 0; i < begin; i++) row[i] = value;
    for (size_t i = end; i < size; i++) row[i] = value;
}

/* Replaces each value x by limit * tanh(x / limit), using tanh(x) = 2 sigmoid(2x) - 1. */
static ISA void cap(float *out, size_t size, float limit) {
    for (size_t i = 0; i < size; i += TILE) {
        vec sigmoid = v_sigmoid(v_mul(v_load_some(out + i, size - i), v_splat(2 / limit)));
        v_store_some(out + i, v_add(v_mul(sigmoid, v_splat(2 * limit)), v_splat(-limit)), size - i);
    }
}

/* Turns [begin, end) of a row of scores into weights, and the rest into exact zeros, which change no sum. Returns
   the weights' total. */
static ISA float softmax(float *row, size_t begin, size_t end, size_t size) {
    vec tops = v_splat(-INFINITY), totals = v_splat(0);
    float lanes[TILE], top = -INFINITY;
    fill_outside(row, begin, end, size, -INFINITY);
    for (size_t i = 0; i < size; i += TILE) tops = v_max(tops, v_load(row + i));
    v_store(lanes, tops);
    for (int i = 0; i < TILE; i++) top = lanes[i] > top ? lanes[i] : top;
    for (size_t i = 0; i < size; i += TILE) v_store(row + i, v_exp(v_add(v_load(row + i), v_splat(-top))));
    fill_outside(row, begin, end, size, 0);
    for (size_t i = 0; i < size; i += TILE) totals = v_add(totals, v_load(row + i));
    return v_sum(totals);
}

/* Returns the position after the last one that a sequence's nth new token sees. */
static size_t visible_end(const sequence *s, size_t n) { return s->position + (s->sees_ahead ? s->tokens : n + 1); }

/* Computes the attention output for the queries [first, first + count) of one sequence and KV head. The sequence's
   tokens start at row `token` of qkv. The steps are: scale the queries, multiply by the keys, cap the scores,
   take the softmax, multiply by the values, and apply the gates. */
static ISA void attend(const attention_pass *pass, const sequence *s, size_t token, size_t kv_head, size_t first,
                       size_t count, float *scores) {
    const attention_args *a = pass->args;
    size_t size = a->head_size, width = pass->width, stride = pass->score_stride, group = a->heads / a->kv_heads;
    size_t begin = window_start(a->window, s->position + first / group) / PAGE * PAGE;
    size_t end = visible_end(s, (first + count - 1) / group), padded = whole(end - begin, TILE) * TILE;
    float *rows = scores + pass->queries * stride, totals[MAX_QUERIES];

    for (size_t n = 0, q = first; n < count; n++, q++) {
        const float *query = query_at(a, token + q / group, kv_head * group + q % group), scale = a->scales[token + q / group];
        for (size_t i = 0; i < size; i++) rows[n * width + i] = query[i] * scale;
        memset(scores + n * stride, 0, padded * sizeof *scores);
    }
    for (size_t at = begin; at < end; at += TILE) {
        const uint8_t *keys = keys_at(a, s, kv_head, at) + at % PAGE / TILE * tile_bytes(a->type, width);
        float_tile((product){keys, size, rows, width, scores + at - begin, stride}, a->type, count);
    }
    for (size_t n = 0; n < count; n++) {
        size_t nth = (first + n) / group, visible_start = window_start(a->window, s->position + nth);
        if (a->score_cap) cap(scores + n * stride, padded, a->score_cap);
        totals[n] = softmax(scores + n * stride, visible_start - begin, visible_end(s, nth) - begin, padded);
    }
    memset(rows, 0, count * width * sizeof *rows);
    for (size_t at = begin; at < end; at += PAGE)
        for (size_t i = 0; i < width; i += TILE) {
            const uint8_t *values = values_at(a, s, kv_head, at) + i / TILE * tile_bytes(a->type, PAGE);
            product p = {values, least(PAGE, end - at), scores + at - begin, stride, rows + i, width};
            float_tile(p, a->type, count);
        }
    for (size_t n = 0, q = first; n < count; n++, q++) {
        float *out = a->out + ((token + q / group) * a->heads + kv_head * group + q % group) * size;
        for (size_t i = 0; i < size; i++) out[i] = rows[n * width + i] / totals[n];
        const float *gates = query_at(a, token + q / group, kv_head * group + q % group) + size;
        for (size_t i = 0; a->gated && i < size; i += TILE)
            v_store_some(out + i, v_mul(v_load_some(out + i, size - i), v_sigmoid(v_load_some(gates + i, size - i))), size - i);
    }
}

/* Returns how many tasks a sequence needs for each of its KV heads. */
static size_t tasks_in(const attention_pass *pass, const sequence *s) {
    return whole(s->tokens * pass->args->heads / pass->args->kv_heads, pass->queries);
}

static ISA void attend_job(void *context, size_t thread) {
    attention_pass *pass = context;
    const attention_args *a = pass->args;
    float *scratch = pass->scratch + thread * pass->queries * (pass->score_stride + pass->width);
    for (size_t task, end; queue_take(&pass->to_attend, pass->threads, 1, &task, &end);) {
        const sequence *s = a->sequences;
        size_t token = 0;
        for (; task >= tasks_in(pass, s) * a->kv_heads; token += s++->tokens) task -= tasks_in(pass, s) * a->kv_heads;
        size_t first = task % tasks_in(pass, s) * pass->queries, queries = s->tokens * a->heads / a->kv_heads;
        attend(pass, s, token, task / tasks_in(pass, s), first, least(pass->queries, queries - first), scratch);
    }
}

static int attention(pool *p, const attention_args *a) {
    attention_pass pass = {.args = a, .threads = pool_threads(p), .width = whole(a->head_size, TILE) * TILE};
    for (size_t i = 0; i < a->sequence_count; i++) {
        /* Rounded up far, so that the scratch memory is not allocated again for each token. */
        size_t stride = whole(a->sequences[i].position + a->sequences[i].tokens, 1024) * 1024 + TILE;
        pass.score_stride = stride > pass.score_stride ? stride : pass.score_stride;
        pass.to_store.count += a->sequences[i].tokens;
    }
    /* The queries of one task share a read of the cache, so tasks are large, but every thread should get one. */
    pass.queries = least(MAX_QUERIES, whole(pass.to_store.count * a->heads, pass.threads));
    for (size_t i = 0; i < a->sequence_count; i++) pass.to_attend.count += tasks_in(&pass, &a->sequences[i]) * a->kv_heads;
    pass.scratch = pool_scratch(p, pass.threads * pass.queries * (pass.score_stride + pass.width) * sizeof(float));
    if (!pass.scratch) return 0;
    if (pass.to_store.count == 1) store_job(&pass, 0);
    else pool_run(p, store_job, &pass);
    pool_run(p, attend_job, &pass);
    return 1;
}
