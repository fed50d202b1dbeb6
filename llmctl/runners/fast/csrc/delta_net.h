/* Gated DeltaNet. Tokens are taken one at a time, since the chunked form's sums would depend on where a prompt is cut.

   A task is one key head of one segment, with the value heads that share it. The state's columns do not depend on each
   other, so a tile of them stays in the L1 cache while all the tokens pass. */

typedef struct {
    const delta_net_args *args;
    size_t threads, width; /* `width` is the value size, rounded up to whole tiles. */
    float *scratch;
    size_t scratch_stride; /* The floats of scratch that each thread has. */
    queue tasks;
} delta_net_pass;

/* A value head's inputs, with a row for each token. */
typedef struct {
    float *queries, *keys, *values; /* The values are replaced by the outputs. */
    float *decays, *rates;
} delta_head;

/* Returns the convolution's inputs at a place in the segment. Places count from the oldest input that the state
   holds. */
static const float *convolved_at(const delta_net_args *a, const segment *s, size_t place) {
    if (place >= a->taps - 1) return a->qkvz + (s->first + place - (a->taps - 1)) * qkvz_width(a);
    return s->from + a->offset + delta_matrices(a) + place * delta_channels(a);
}

/* Applies the convolution and SiLU to `count` channels of every token, and saves those channels' newest inputs in the
   state. */
static ISA void convolve(const delta_net_args *a, const segment *s, size_t channel, size_t count, float *out, size_t stride) {
    for (size_t t = 0; t < s->tokens; t++, out += stride) {
        memset(out, 0, stride * sizeof *out);
        for (size_t tap = 0; tap < a->taps; tap++) {
            const float *x = convolved_at(a, s, t + tap) + channel, *weights = a->convolution + tap * delta_channels(a) + channel;
            for (size_t i = 0; i < count; i++) out[i] += x[i] * weights[i];
        }
        for (size_t i = 0; i < count; i += TILE) v_store_some(out + i, v_activate(v_load_some(out + i, count - i), SILU), count - i);
    }
    float *kept = s->to + a->offset + delta_matrices(a) + channel;
    for (size_t n = 0; n + 1 < a->taps; n++)
        memcpy(kept + n * delta_channels(a), convolved_at(a, s, s->tokens + n) + channel, count * sizeof *kept);
}

/* Scales each of `count` rows to the given Euclidean length. */
static ISA void set_lengths(float *rows, size_t count, size_t size, float length) {
    for (; count--; rows += size) {
        float scale = length / sqrtf(sum_of_squares(rows, size) + 1e-6f);
        for (size_t i = 0; i < size; i++) rows[i] *= scale;
    }
}

/* Fills in each token's decay of the state, and its rate of update, for one value head. */
static ISA void read_gates(const delta_net_args *a, const segment *s, size_t head, const delta_head *h) {
    for (size_t t = 0; t < s->tokens; t++) {
        const float *gates = a->gates + (s->first + t) * 2 * a->value_heads + head;
        float step = gates[a->value_heads] + a->decay_bias[head];
        float fall = expf(a->decay[head]) * (step > 20 ? step : log1pf(expf(step)));
        h->decays[t] = expf(fall > 60 ? -60 : -fall); /* Clear of the slow subnormal range. */
        h->rates[t] = 1 / (1 + expf(-gates[0]));
    }
}

/* Returns key @ state, for one tile. Even and odd rows have their own sums, here and in `update`, to hide the
   latency. */
INLINE vec recall(const float *state, const float *key, size_t size) {
    vec sums[2] = {v_splat(0), v_splat(0)};
    for (size_t i = 0; i < size; i += 2)
        UNROLLED for (size_t n = 0; n < 2; n++) sums[n] = v_fma(v_load(state + (i + n) * TILE), v_splat(key[i + n]), sums[n]);
    return v_add(sums[0], sums[1]);
}

/* Updates one tile of the state for token t, and replaces `value` by the token's output. Returns next_key @ the new
   state, so that the next token needs no pass of `recall`. */
INLINE vec update(const float *from, float *to, const delta_head *h, size_t t, size_t size, float *value, vec recalled,
                  const float *next_key, const int fetches_ahead) {
    const float *key = h->keys + t * size, *query = h->queries + t * size;
    vec decay = v_splat(h->decays[t]), outs[2] = {v_splat(0), v_splat(0)}, sums[2] = {v_splat(0), v_splat(0)};
    vec change = v_mul(v_fma(recalled, v_splat(-h->decays[t]), v_load(value)), v_splat(h->rates[t]));
    for (size_t i = 0; i < size; i += 2)
        UNROLLED for (size_t n = 0; n < 2; n++) {
            if (fetches_ahead) prefetch((uintptr_t)from + (size + i + n) * TILE * sizeof *from);
            vec row = v_fma(v_load(from + (i + n) * TILE), decay, v_mul(change, v_splat(key[i + n])));
            v_store(to + (i + n) * TILE, row);
            outs[n] = v_fma(row, v_splat(query[i + n]), outs[n]);
            sums[n] = v_fma(row, v_splat(next_key[i + n]), sums[n]);
        }
    v_store(value, v_add(outs[0], outs[1]));
    return v_add(sums[0], sums[1]);
}

/* Runs the recurrence over a segment's tokens for one value head, a tile of its state at a time. */
static ISA void recur(const delta_net_pass *pass, const segment *s, size_t head, const delta_head *h) {
    size_t size = pass->args->key_size, last = s->tokens - 1;
    for (size_t column = 0; column < pass->width; column += TILE) {
        size_t at = pass->args->offset + (head * pass->width + column) * size;
        float *to = s->to + at, *values = h->values + column;
        vec recalled = recall(s->from + at, h->keys, size);
        recalled = update(s->from + at, to, h, 0, size, values, recalled, h->keys + least(1, last) * size, 1);
        for (size_t t = 1; t <= last; t++)
            recalled = update(to, to, h, t, size, values + t * pass->width, recalled, h->keys + least(t + 1, last) * size, 0);
    }
}

static ISA void delta_net_task(const delta_net_pass *pass, const segment *s, size_t key_head, float *scratch) {
    const delta_net_args *a = pass->args;
    size_t size = a->key_size, group = a->value_heads / a->key_heads, tokens = s->tokens;
    delta_head h = {.values = scratch, .queries = scratch + tokens * pass->width};
    h.keys = h.queries + tokens * size, h.decays = h.keys + tokens * size, h.rates = h.decays + tokens;
    convolve(a, s, key_head * size, size, h.queries, size);
    convolve(a, s, (a->key_heads + key_head) * size, size, h.keys, size);
    set_lengths(h.queries, tokens, size, 1 / sqrtf((float)size));
    set_lengths(h.keys, tokens, size, 1);
    for (size_t head = key_head * group; head < (key_head + 1) * group; head++) {
        convolve(a, s, 2 * a->key_heads * size + head * a->value_size, a->value_size, h.values, pass->width);
        read_gates(a, s, head, &h);
        recur(pass, s, head, &h);
        for (size_t t = 0; t < tokens; t++) {
            const float *z = a->qkvz + (s->first + t) * qkvz_width(a) + delta_channels(a) + head * a->value_size;
            float *out = a->out + ((s->first + t) * a->value_heads + head) * a->value_size;
            rms_norm(out, h.values + t * pass->width, a->norm, a->value_size, a->eps);
            gate(out, z, out, a->value_size, SILU);
        }
    }
}

static ISA void delta_net_job(void *context, size_t thread) {
    delta_net_pass *pass = context;
    const delta_net_args *a = pass->args;
    for (size_t task, end; queue_take(&pass->tasks, pass->threads, 4, &task, &end);)
        for (; task < end; task++)
            delta_net_task(pass, a->segments + task / a->key_heads, task % a->key_heads, pass->scratch + thread * pass->scratch_stride);
}

static int delta_net(pool *p, const delta_net_args *a) {
    delta_net_pass pass = {.args = a, .threads = pool_threads(p), .width = whole(a->value_size, TILE) * TILE};
    size_t longest = 0;
    for (size_t i = 0; i < a->segment_count; i++) longest = a->segments[i].tokens > longest ? a->segments[i].tokens : longest;
    pass.tasks.count = a->segment_count * a->key_heads;
    pass.scratch_stride = whole(longest * (pass.width + 2 * a->key_size + 2), TILE) * TILE;
    if (!(pass.scratch = pool_scratch(p, pass.threads * pass.scratch_stride * sizeof(float)))) return 0;
    pool_run(p, delta_net_job, &pass);
    return 1;
}
