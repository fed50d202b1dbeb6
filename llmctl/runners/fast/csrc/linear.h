/* The linear operation. Beside what floats.h, bf16.h and shorts.h need, the including file defines:
     qblock     a block of one token's quantised activations
     quantise   fills a qblock from floats, given the size of the largest weight that it may meet
     int_block  adds a block of a tile, times each token's qblock, to sums[token][0..TILE) */
#include <stdlib.h>

enum { REDUCED_TOKENS = 16, LONGEST_RUN = 64 };

/* One pass over the matrix, for up to MAX_TOKENS tokens from `first` on. */
typedef struct {
    const linear_args *args;
    size_t first, tokens, threads;
    int largest_weight;
    float *inputs;  /* [tokens][input_stride]: f(x), padded with zeros. */
    qblock *blocks; /* [blocks][tokens]: the inputs quantised, in the order that a tile reads it. */
    float *rounded; /* [tokens][rounded_stride]: the inputs as bf16_panel reads them. It may be `inputs` itself. */
    int16_t *shorts; /* [tokens][short_stride]: the inputs as an INT16 matrix reads them, with `short_scales`. */
    float short_scales[MAX_TOKENS];
    float *reduced; /* [tokens][reduced_stride]: each token through its adapter's `down`. */
    size_t input_stride, rounded_stride, short_stride, reduced_stride;
    queue to_prepare, to_reduce, to_multiply;
    counter reductions_done;
} linear_pass;

/* Computes f(x) for one token, and rounds or quantises it if the matrix's type needs that. */
static ISA void prepare_token(linear_pass *pass, size_t t) {
    const linear_args *a = pass->args;
    size_t columns = a->weights->columns, blocks = whole(columns, BLOCK);
    const float *x = a->x + (pass->first + t) * columns * (a->gated ? 2 : 1);
    float *input = pass->inputs + t * pass->input_stride;
    if (a->gated) gate(input, x, x + columns, columns, a->gated);
    else if (a->norm) rms_norm(input, x, a->norm, columns, a->eps);
    else memcpy(input, x, columns * sizeof *x);
    if (a->weights->type < BF16) return;
    memset(input + columns, 0, (blocks * BLOCK - columns) * sizeof *input);
    if (a->weights->type == BF16) round_to_bf16(pass->rounded + t * pass->rounded_stride, input, blocks * BLOCK);
    else if (a->weights->type == INT16) pass->short_scales[t] = round_to_shorts(pass->shorts + t * pass->short_stride, input, blocks * BLOCK);
    else for (size_t b = 0; b < blocks; b++) quantise(input + b * BLOCK, pass->largest_weight, &pass->blocks[b * pass->tokens + t]);
}

static ISA void prepare_job(void *context, size_t thread) {
    linear_pass *pass = context;
    (void)thread;
    for (size_t t, end; queue_take(&pass->to_prepare, pass->threads, MAX_TOKENS, &t, &end);)
        for (; t < end; t++) prepare_token(pass, t);
}

/* Returns the part of a span that falls in this pass, counted from the pass's first token. */
static span clip(const linear_pass *pass, span s) {
    size_t last = pass->first + pass->tokens;
    s.begin = s.begin < pass->first ? 0 : least(s.begin, last) - pass->first;
    s.end = s.end < pass->first ? 0 : least(s.end, last) - pass->first;
    return s;
}

/* Returns how many reductions a span needs. A reduction multiplies up to REDUCED_TOKENS tokens by one tile of their
   adapter's `down`. */
static size_t reductions_in(span s) { return whole(s.end - s.begin, REDUCED_TOKENS) * whole(s.update->down.rows, TILE); }

/* Computes one reduction into `reduced`. `index` counts through the reductions of all spans. */
static ISA void reduce(const linear_pass *pass, size_t index) {
    const span *next = pass->args->spans;
    span s;
    while (index >= reductions_in(s = clip(pass, *next++))) index -= reductions_in(s);
    const matrix *down = &s.update->down;
    size_t tile = index % whole(down->rows, TILE), first = s.begin + index / whole(down->rows, TILE) * REDUCED_TOKENS;
    size_t tokens = least(REDUCED_TOKENS, s.end - first);
    float sums[REDUCED_TOKENS * TILE] = {0};
    const uint8_t *data = down->data + tile * tile_bytes(down->type, down->columns);
    const float *x = pass->inputs + first * pass->input_stride;
    float_tile((product){data, down->columns, x, pass->input_stride, sums, TILE}, down->type, tokens);
    for (size_t t = 0; t < tokens; t++)
        v_store(pass->reduced + (first + t) * pass->reduced_stride + tile * TILE,
                v_mul(v_load(sums + t * TILE), v_load(down->row_scales + tile * TILE)));
}

/* Adds the products of one or two INT8 or INT4 tiles and the inputs to `sums`. Two tiles take turns at each block. */
INLINE void int_tiles(const linear_pass *pass, const format type, const size_t *tiles, const size_t count, const size_t tokens,
                      float *sums) {
    const matrix m = *pass->args->weights;
    const qblock *x = pass->blocks;
    size_t blocks = whole(m.columns, BLOCK), ahead = count == 1 ? WEIGHTS_AHEAD : 2 * PANEL_AHEAD;
    size_t first = tiles[0] * blocks, apart = (tiles[count - 1] - tiles[0]) * blocks;
    for (size_t b = 0; b < blocks; b++)
        ROLLED for (size_t r = 0, index = first + b; r < count; r++, index += apart) {
            const uint8_t *w = m.data + index * block_bytes(type);
            const uint16_t *scales = m.block_scales + index * TILE;
            for (size_t line = 0; line < block_bytes(type); line += 64) prefetch_far((uintptr_t)w + ahead + line);
            prefetch_far((uintptr_t)scales + ahead / 4);
            int_block(w, type, m.levels, v_load_f16(scales), x + b * tokens, tokens, sums + r * tokens * TILE);
        }
}

/* Sets `sums` to the products of `count` tiles and the inputs, for any type but BF16 and INT16. Passing constants to
   int_tiles gives each type, and each of a few numbers of tokens, a loop of its own. */
static ISA void multiply_others(const linear_pass *pass, const size_t *tiles, size_t count, float *sums) {
    const matrix *m = pass->args->weights;
    size_t tokens = pass->tokens;
    memset(sums, 0, count * tokens * TILE * sizeof *sums);
    if (count == PANEL && m->type == INT4 && tokens == 1) int_tiles(pass, INT4, tiles, PANEL, 1, sums);
    else if (count == PANEL && m->type == INT4 && tokens == 2) int_tiles(pass, INT4, tiles, PANEL, 2, sums);
    else if (count == PANEL && m->type == INT8 && tokens == 1) int_tiles(pass, INT8, tiles, PANEL, 1, sums);
    else
        for (size_t r = 0; r < count; r++, sums += tokens * TILE) {
            const uint8_t *data = m->data + tiles[r] * tile_bytes(m->type, m->columns);
            if (m->type == INT4) int_tiles(pass, INT4, tiles + r, 1, tokens, sums);
            else if (m->type == INT8) int_tiles(pass, INT8, tiles + r, 1, tokens, sums);
            else float_tile((product){data, m->columns, pass->inputs, pass->input_stride, sums, TILE}, m->type, tokens);
        }
}

/* Sets `sums` to the products of two BF16 or INT16 tiles and the inputs. */
static ISA void multiply_panel(const linear_pass *pass, const uint8_t *first, const uint8_t *second, float *sums) {
    const matrix *m = pass->args->weights;
    size_t tokens = pass->tokens, pairs = whole(m->columns, 2);
    if (m->type == BF16) {
        memset(sums, 0, PANEL * tokens * TILE * sizeof *sums);
        bf16_panel((panel){{first, second}, pairs, pass->rounded, pass->rounded_stride, tokens, sums, 0, 0});
        return;
    }
    multiply_shorts_in_slices((short_panel){{first, second}, pairs, pass->shorts, pass->short_stride, tokens, sums, 0});
    for (size_t r = 0; r < PANEL; r++)
        for (size_t t = 0; t < tokens; t++, sums += TILE) v_store(sums, v_mul(v_load(sums), v_splat(pass->short_scales[t])));
}

/* Returns the tile that is multiplied in the `slot`th place, of the `count` tiles from `first` on. Each two slots are
   a panel. A few tokens wait for memory, which gives more to two long streams than to one, so their panels take a tile
   from each half. */
static size_t tile_in_slot(const linear_pass *pass, size_t first, size_t count, size_t slot) {
    size_t few = pass->args->weights->type == BF16 ? FEW_BF16_TOKENS : FEW_TOKENS;
    return first + (pass->tokens <= few ? slot / PANEL + slot % PANEL * whole(count, PANEL) : slot);
}

/* Sets each slot of `sums` to the product of its tile and the inputs, times the row scales. `sums` must have room for
   whole panels. */
static ISA void multiply_tiles(const linear_pass *pass, size_t first, size_t count, float *sums) {
    const matrix *m = pass->args->weights;
    size_t tokens = pass->tokens, bytes = tile_bytes(m->type, m->columns);
    for (size_t slot = 0; slot < count; slot += PANEL) {
        size_t in_panel = least(PANEL, count - slot);
        /* A last tile that has no partner stands in for one. */
        size_t tiles[PANEL] = {tile_in_slot(pass, first, count, slot), tile_in_slot(pass, first, count, slot + in_panel - 1)};
        if (m->type == BF16 || m->type == INT16) multiply_panel(pass, m->data + tiles[0] * bytes, m->data + tiles[1] * bytes, sums);
        else multiply_others(pass, tiles, in_panel, sums);
        for (size_t r = 0; r < in_panel; r++)
            for (size_t t = 0; t < tokens; t++, sums += TILE) v_store(sums, v_mul(v_load(sums), v_load(m->row_scales + tiles[r] * TILE)));
    }
}

/* Adds a span's LoRA, if it has one, and the bias, and writes the result. */
static ISA void finish_span(const linear_pass *pass, span s, size_t tile, float *sums) {
    const linear_args *a = pass->args;
    const lora *u = s.update;
    const float *bias = u && u->bias ? u->bias : a->weights->bias;
    size_t rows = a->weights->rows, row = tile * TILE;
    if (s.begin == s.end) return;
    if (u && u->starts[tile] >= 0) {
        const uint8_t *up = u->up + tile * tile_bytes(u->down.type, u->rank);
        const float *x = pass->reduced + s.begin * pass->reduced_stride + u->starts[tile];
        product p = {up, u->rank, x, pass->reduced_stride, sums + s.begin * TILE, TILE};
        float_tile(p, u->down.type, s.end - s.begin);
    }
    for (size_t t = s.begin; t < s.end; t++) {
        float *out = a->out + (pass->first + t) * rows + row;
        vec y = v_load(sums + t * TILE);
        if (u && u->magnitude) y = v_mul(y, v_load(u->magnitude + row));
        if (bias) y = v_add(y, v_load(bias + row));
        if (a->accumulate) y = v_add(y, v_load_some(out, rows - row));
        v_store_some(out, y, rows - row);
    }
}

/* Writes one tile's results for every token: those of each span, and those between the spans, which have no LoRA. */
static ISA void finish_tile(const linear_pass *pass, size_t tile, float *sums) {
    size_t done = 0;
    for (size_t i = 0; i < pass->args->span_count; i++) {
        span s = clip(pass, pass->args->spans[i]);
        finish_span(pass, (span){done, s.begin, NULL}, tile, sums);
        finish_span(pass, s, tile, sums);
        done = s.end;
    }
    finish_span(pass, (span){done, pass->tokens, NULL}, tile, sums);
}

/* One thread's share of a pass. The reductions are handed out first. A thread waits for them only after it has
   multiplied as many panels as it has room for, and by then they are usually done. */
static ISA void multiply_job(void *context, size_t thread) {
    linear_pass *pass = context;
    float room[PANEL * MAX_TOKENS * TILE + TILE], *sums = room + (-(uintptr_t)room & 63) / sizeof *room;
    size_t begin, end, tiles = whole(pass->args->weights->rows, TILE), at_once = MAX_TOKENS / pass->tokens * PANEL;
    (void)thread;
    while (queue_take(&pass->to_reduce, pass->threads, 1, &begin, &end)) {
        reduce(pass, begin);
        counter_add(&pass->reductions_done, 1);
    }
    while (queue_take(&pass->to_multiply, pass->threads, LONGEST_RUN, &begin, &end))
        for (size_t first = begin * PANEL, last = least(end * PANEL, tiles); first < last; first += at_once) {
            size_t count = least(at_once, last - first);
            multiply_tiles(pass, first, count, sums);
            counter_wait(&pass->reductions_done, (long)pass->to_reduce.count);
            for (size_t slot = 0; slot < count; slot++)
                finish_tile(pass, tile_in_slot(pass, first, count, slot), sums + slot * pass->tokens * TILE);
        }
}

/* Returns the size of the largest integer that an INT8 or INT4 matrix can hold. */
static int largest_weight_of(const matrix *m) {
    int largest = 1;
    for (int i = 0; i < 16; i++) largest = abs(m->levels[i]) > largest ? abs(m->levels[i]) : largest;
    return m->type == INT4 ? largest : 127;
}

static int linear_in_one_pass(pool *p, const linear_args *args, size_t first, size_t tokens) {
    size_t blocks = whole(args->weights->columns, BLOCK);
    linear_pass pass = {.args = args, .first = first, .tokens = tokens, .threads = pool_threads(p)};
    pass.largest_weight = largest_weight_of(args->weights);
    pass.input_stride = blocks * BLOCK + TILE; /* Rows a power of two apart would fight over the same cache sets. */
    pass.rounded_stride = blocks * BLOCK / 2 * WORDS_IN_PAIR + TILE;
    pass.short_stride = blocks * BLOCK + 2 * TILE;
    pass.to_prepare.count = tokens;
    pass.to_multiply.count = whole(args->weights->rows, PANEL * TILE);
    for (size_t i = 0; i < args->span_count; i++) {
        size_t width = whole(args->spans[i].update->down.rows, TILE) * TILE;
        pass.reduced_stride = width > pass.reduced_stride ? width : pass.reduced_stride;
        pass.to_reduce.count += reductions_in(clip(&pass, args->spans[i]));
    }
    size_t floats = tokens * (pass.input_stride + pass.reduced_stride);
    size_t narrowed = args->weights->type == BF16 ? pass.rounded_stride * sizeof(float) : blocks * sizeof(qblock);
    if (args->weights->type == INT16) narrowed = pass.short_stride * sizeof(int16_t);
    pass.inputs = pool_scratch(p, floats * sizeof(float) + tokens * narrowed);
    if (!pass.inputs) return 0;
    pass.reduced = pass.inputs + tokens * pass.input_stride;
    pass.blocks = (qblock *)(pass.inputs + floats);
    pass.shorts = (int16_t *)(pass.inputs + floats);
    pass.rounded = WORDS_IN_PAIR == 1 ? pass.inputs + floats : pass.inputs;
    if (tokens == 1) prepare_job(&pass, 0);
    else pool_run(p, prepare_job, &pass);
    pool_run(p, multiply_job, &pass);
    return 1;
}

static int linear(pool *p, const linear_args *args) {
    for (size_t first = 0; first < args->tokens; first += MAX_TOKENS)
        if (!linear_in_one_pass(p, args, first, least(MAX_TOKENS, args->tokens - first))) return 0;
    return 1;
}
