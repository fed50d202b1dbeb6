/* Holds each instruction set's kernels to the portable ones, on odd shapes. It needs no Python, so that it can run
   under the sanitisers and under emulation. Prints the names of the sets that it checked. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

extern const kernels portable_kernels;

static void *owned[4096];
static size_t owned_count;
static uint64_t state = 1;

static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

/* Exactly this size, so that a sanitiser sees any access past it. */
static void *allocate(size_t bytes) { return owned[owned_count++] = calloc(bytes, 1); }

static float *floats(size_t count) {
    float *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (float)below(2001) / 1000 - 1;
    return values;
}

static float *copy(const float *values, size_t count) { return memcpy(allocate(count * sizeof *values), values, count * sizeof *values); }

static void *weights(format type, size_t bytes) {
    if (type == F32) return floats(bytes / 4);
    uint8_t *data = allocate(bytes);
    for (size_t i = 0; i < bytes; i++) data[i] = (uint8_t)(type == INT8 ? below(255) - 127 : below(256));
    /* 16-bit floats get an exponent that keeps them near 1. */
    for (size_t i = 1; type < INT8 && i < bytes; i += 2) data[i] = (uint8_t)((data[i] & (type == F16 ? 0x87 : 0x80)) | (type == F16 ? 0x38 : 0x3f));
    return data;
}

static matrix random_matrix(format type, size_t rows, size_t columns) {
    size_t padded = whole(rows, TILE) * TILE;
    matrix m = {type, rows, columns, weights(type, padded / TILE * tile_bytes(type, columns)),
                weights(F16, padded * whole(columns, BLOCK) * 2), floats(padded), below(2) ? floats(padded) : NULL, {0}};
    for (int i = 0; i < 16; i++) m.levels[i] = (int8_t)(i % 15 ? (int)below(255) - 127 : i ? 127 : -127);
    return m;
}

static const lora *random_lora(const matrix *m) {
    size_t tiles = whole(m->rows, TILE), rank = 1 + below(20), down_rows = rank + below(30);
    lora *u = allocate(sizeof *u);
    int32_t *starts = allocate(tiles * sizeof *starts);
    for (size_t i = 0; i < tiles; i++) starts[i] = (int32_t)below(down_rows - rank + 2) - 1;
    format type = (format)below(2);
    *u = (lora){random_matrix(type, down_rows, m->columns), weights(type, tiles * tile_bytes(type, rank)), starts, rank,
                m->rows, below(2) ? floats(tiles * TILE) : NULL, below(2) ? floats(tiles * TILE) : NULL};
    return u;
}

static void compare_within(float share, const char *what, const float *got, const float *wanted, size_t count) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(wanted[i]));
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - wanted[i]) <= share * largest)) {
            fprintf(stderr, "%s: value %zu is %g, not %g\n", what, i, got[i], wanted[i]);
            exit(1);
        }
}

static void compare(const char *what, const float *got, const float *wanted, size_t count) { compare_within(2e-5f, what, got, wanted, count); }

/* Makes activations that AVX2 and the portable set both round to the same integers: each bundle starts with 1 or -1,
   and the rest of it is small. */
static void round_for_bundles(float *x, size_t tokens, size_t columns) {
    for (size_t i = 0; i < tokens * columns; i++) {
        size_t column = i % columns % 16;
        if (column == 0 || column == 2) x[i] = x[i] < 0 ? -1 : 1;
        else x[i] = roundf(column < 4 ? -x[i - 1] * fabsf(x[i]) * 17 : x[i] * 17) / 127;
    }
}

static void check_linear(const kernels *k, pool *many, pool *one, int round) {
    static const size_t token_counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 13, 17, MAX_TOKENS + 3};
    format type = (format)(round % 5);
    int has_bundles = has_blocks(type) && !strcmp(k->name, "avx2");
    size_t tokens = token_counts[round % 11], span_count = 0, input = type == BF16 || has_bundles ? 0 : below(3);
    int is_wide = type == BF16 && round < 10; /* More columns than one slice. */
    matrix m = random_matrix(type, 1 + below(70), (is_wide ? 2100 : 1) + below(200));
    span spans[3];
    for (size_t at = below(2); at < tokens && span_count < 3; at = spans[span_count++].end + below(2))
        spans[span_count] = (span){at, at + 1 + below(tokens - at), random_lora(&m)};
    float *x = floats(tokens * m.columns * (input == 2 ? 2 : 1));
    /* One set rounds these activations to bf16, so they are given none that it would change. */
    for (size_t i = 0; type == BF16 && i < tokens * m.columns; i++) x[i] = roundf(x[i] * 128) / 128;
    if (has_bundles) round_for_bundles(x, tokens, m.columns);
    linear_args args = {&m, spans, span_count, tokens, x,
                        input == 1 ? floats(m.columns) : NULL, 1e-6f, input == 2 ? SILU + below(2) : UNGATED, (int)below(2), floats(tokens * m.rows)};
    linear_args plain = args;
    plain.out = copy(args.out, tokens * m.rows);
    if (!k->linear(many, &args) || !portable_kernels.linear(one, &plain)) exit(2);
    compare_within(has_bundles ? 3e-4f : 2e-5f, "linear", args.out, plain.out, tokens * m.rows);
}

static void check_coarsen(const kernels *k, pool *many, pool *one, int round) {
    matrix m = random_matrix((format)(round % 3), 1 + below(70), 1 + below(200));
    size_t blocks = whole(m.rows, TILE) * whole(m.columns, BLOCK), bytes = blocks * block_bytes(INT4);
    coarsen_args args = {&m, allocate(bytes), allocate(blocks * TILE * 2)}, plain = {&m, allocate(bytes), allocate(blocks * TILE * 2)};
    if (!k->coarsen(many, &args) || !portable_kernels.coarsen(one, &plain)) exit(2);
    if (memcmp(args.codes, plain.codes, bytes) || memcmp(args.block_scales, plain.block_scales, blocks * TILE * 2)) {
        fputs("coarsen: the codes or the scales differ\n", stderr);
        exit(1);
    }
}

static void check_attention(const kernels *k, pool *many, pool *one, int round) {
    size_t kv_heads = 1 + below(3), heads = kv_heads * (1 + below(7)), size = 2 + 2 * below(20), count = 1 + below(3), tokens = 0;
    format type = (format)(round % 2);
    size_t layer_bytes = kv_heads * 2 * head_bytes(type, size), window = below(2) * below(100);
    sequence sequences[3];
    for (size_t i = 0; i < count; i++) {
        sequences[i] = (sequence){NULL, below(150), below(2) ? 1 : 1 + below(20)};
        size_t pages = whole(sequences[i].position + sequences[i].tokens, PAGE) - window_start(window, sequences[i].position) / PAGE;
        sequences[i].pages = allocate(pages * sizeof(void *));
        for (size_t p = 0; p < pages; p++) sequences[i].pages[p] = weights(type, 2 * layer_bytes);
        tokens += sequences[i].tokens;
    }
    attention_args args = {sequences, count, window, type, below(2) * layer_bytes, heads, kv_heads, size, 2 + 2 * below(size / 2),
                           1 + below(3), (int)below(2), (int)below(2), below(2) ? floats(size) : NULL,
                           below(2) ? floats(size) : NULL, 1e-6f, (float)(round % 3), .scales = floats(tokens)};
    size_t inputs = tokens * qkv_width(&args), outputs = tokens * heads * size;
    args.rope = floats(tokens * args.rope_size), args.qkv = floats(inputs), args.out = floats(outputs);
    attention_args plain = args;
    plain.qkv = copy(args.qkv, inputs);
    plain.out = floats(outputs);
    if (!k->attention(many, &args) || !portable_kernels.attention(one, &plain)) exit(2);
    compare("attention", args.out, plain.out, outputs);
}

static void check_short_convolution(const kernels *k, pool *one) {
    size_t offset = below(9), taps = 2 + below(3), channels = 1 + below(40), tokens = 1 + below(6), state = offset + (taps - 1) * channels;
    float *from = floats(state), *in_place = copy(from, state);
    segment ours = {0, tokens, from, copy(from, state)}, theirs = {0, tokens, in_place, in_place};
    short_convolution_args args = {&ours, 1, offset, taps, channels, floats(taps * channels), floats(tokens * 3 * channels), floats(tokens * channels)};
    short_convolution_args plain = args;
    plain.segments = &theirs, plain.out = floats(tokens * channels);
    if (!k->short_convolution(one, &args) || !portable_kernels.short_convolution(one, &plain)) exit(2);
    compare("short_convolution", args.out, plain.out, tokens * channels);
    compare("short_convolution's state", ours.to, theirs.to, state);
}

static void check_block_masses(const kernels *k, pool *many, pool *one) {
    size_t count = 1 + below(below(4) ? 700 : 20000), blocks = whole(count, LOGIT_BLOCK);
    block_masses_args args = {count, floats(count), 1, 0.7f, below(2) ? 0.5f : -INFINITY, floats(blocks)}, plain = args;
    plain.masses = floats(blocks);
    if (!k->block_masses(many, &args) || !portable_kernels.block_masses(one, &plain)) exit(2);
    compare("block_masses", args.masses, plain.masses, blocks);
}

static void check_delta_net(const kernels *k, pool *many, pool *one) {
    segment segments[2][3];
    size_t key_heads = 1 + below(2), count = 1 + below(3), tokens = 0;
    delta_net_args args = {segments[0], count, below(9), key_heads, key_heads * (1 + below(3)), 2 + 2 * below(10), 1 + below(40), 1 + below(4)};
    size_t state = args.offset + delta_state(&args);
    for (size_t i = 0; i < count; tokens += segments[0][i++].tokens) {
        float *from = floats(state);
        segments[0][i] = segments[1][i] = (segment){tokens, 1 + below(6), from, below(2) ? from : copy(from, state)};
        segments[1][i].from = segments[1][i].to = copy(from, state);
    }
    size_t outputs = tokens * args.value_heads * args.value_size;
    args.convolution = floats(args.taps * delta_channels(&args)), args.norm = floats(args.value_size), args.eps = 1e-2f;
    args.decay = floats(args.value_heads), args.decay_bias = floats(args.value_heads);
    args.qkvz = floats(tokens * qkvz_width(&args)), args.gates = floats(tokens * 2 * args.value_heads), args.out = floats(outputs);
    delta_net_args plain = args;
    plain.segments = segments[1], plain.out = floats(outputs);
    if (!k->delta_net(many, &args) || !portable_kernels.delta_net(one, &plain)) exit(2);
    compare("delta_net", args.out, plain.out, outputs);
    for (size_t i = 0; i < count; i++) compare("state", segments[0][i].to, segments[1][i].to, state);
}

static void check_rows(const kernels *k, pool *many, pool *one, int round) {
    size_t rows = round < 3 ? 90 : 1 + below(4), width = round < 3 ? 201 : 1 + below(50), stride = width + below(5);
    rows_args args = {round % 3, rows, width, stride, floats(rows * width), floats(rows * stride), floats(width), 1e-6f, 0.7f, SILU + below(2)};
    rows_args plain = args;
    plain.out = copy(args.out, rows * width);
    if (!k->each_row(many, &args) || !portable_kernels.each_row(one, &plain)) exit(2);
    compare("rows", args.out, plain.out, rows * width);
}

static void check_four_bit(const kernels *k, pool *many, pool *one, int round) {
    size_t rows = 1 + below(20), columns = round % 8 ? 1 + below(99) : BLOCK * (1 + below(2)), size = rows * columns;
    size_t blocks = whole(size, BLOCK), bytes = whole(rows, TILE) * tile_bytes(INT4, columns);
    format type = (format)below(3);
    four_bit_args args = {rows, columns, allocate(whole(size, 2)), floats(blocks), type, weights(type, size * float_bytes(type)),
                          floats(15), weights(INT4, 256), NULL, floats(256), floats(rows)};
    four_bit_args plain = args;
    plain.codes = allocate(whole(size, 2)), plain.absmax = floats(blocks), plain.squares = floats(rows);
    if (!k->four_bit(many, &args) || !portable_kernels.four_bit(one, &plain) || memcmp(args.codes, plain.codes, whole(size, 2))) exit(2);
    compare("absmax", args.absmax, plain.absmax, blocks);
    if (columns % BLOCK) return;
    args.tiles = allocate(bytes), plain.tiles = allocate(bytes);
    if (!k->four_bit(many, &args) || !portable_kernels.four_bit(one, &plain) || memcmp(args.tiles, plain.tiles, bytes)) exit(2);
    compare("squares", args.squares, plain.squares, rows);
}

static void check_narrow(const kernels *k, pool *many, pool *one) {
    size_t rows = 1 + below(40), columns = 1 + below(150), bytes = whole(rows, TILE) * tile_bytes(F16, columns);
    narrow_args args = {rows, columns, floats(rows * columns), 0.25f, allocate(bytes)}, plain = args;
    plain.tiles = allocate(bytes);
    if (!k->narrow(many, &args) || !portable_kernels.narrow(one, &plain) || memcmp(args.tiles, plain.tiles, bytes)) exit(2);
}

static void check_tower_rows(const kernels *k, pool *many, pool *one, int round) {
    size_t rows = 1 + below(4), half = 1 + below(20), head = 2 * half * (1 + below(2)), width = head * (1 + below(3));
    size_t stride = NORM + round % 3 == ROTATE ? head : width;
    rows_args args = {NORM + round % 3, rows, width, stride, floats(rows * width), floats(rows * stride), floats(width), 1e-6f, 0,
                      SILU + below(3), below(2) ? floats(width) : NULL, half};
    rows_args plain = args;
    plain.out = copy(args.out, rows * width);
    if (!k->each_row(many, &args) || !portable_kernels.each_row(one, &plain)) exit(2);
    compare("tower rows", args.out, plain.out, rows * width);
}

static void check_shorts(const kernels *k, pool *many, pool *one, int round) {
    size_t rows = 1 + below(50), columns = (round ? 1 : 400) + below(100), tokens = 1 + below(16), padded = whole(rows, TILE) * TILE;
    size_t bytes = padded / TILE * tile_bytes(INT16, columns);
    format type = (format)below(3);
    pack_shorts_args packing = {rows, columns, type, weights(type, rows * columns * float_bytes(type)), allocate(bytes), floats(padded), floats(padded)};
    pack_shorts_args plain_packing = packing;
    plain_packing.tiles = allocate(bytes);
    if (!k->pack_shorts(many, &packing) || !portable_kernels.pack_shorts(one, &plain_packing)) exit(2);
    if (memcmp(packing.tiles, plain_packing.tiles, bytes)) exit(2);
    matrix m = {INT16, rows, columns, packing.tiles, NULL, packing.row_scales, floats(padded), {0}};
    span all = {0, tokens, random_lora(&m)};
    linear_args args = {&m, &all, below(2), tokens, floats(tokens * columns), NULL, 0, UNGATED, 0, floats(tokens * rows)}, plain = args;
    plain.out = floats(tokens * rows);
    if (!k->linear(many, &args) || !portable_kernels.linear(one, &plain)) exit(2);
    compare("shorts", args.out, plain.out, tokens * rows);
}

static void check_patch_attention(const kernels *k, pool *many, pool *one) {
    size_t heads = 1 + below(2), size = 2 + 2 * below(12), patches = 1 + below(2 * KEY_BLOCK), count = 1 + below(40), width = heads * size;
    size_t bytes = heads * whole(patches, KEY_BLOCK) * key_block_bytes(size);
    patch_attention_args args = {heads, size, patches, allocate(bytes), floats(patches * width), floats(patches * width),
                                 count, floats(count * width), 2, floats(count * width)};
    patch_attention_args plain = args;
    plain.packed = allocate(bytes), plain.out = floats(count * width);
    if (!k->pack_keys(many, &args) || !portable_kernels.pack_keys(one, &plain) || memcmp(args.packed, plain.packed, bytes)) exit(2);
    if (!k->patch_attention(many, &args) || !portable_kernels.patch_attention(one, &plain)) exit(2);
    /* A fused multiply-add may round a weight to the next integer, which is one part in 2^15 of the greatest. */
    compare_within(2e-4f, "patch attention", args.out, plain.out, count * width);
}

int main(void) {
#ifdef EMULATED
    extern const kernels emulated_kernels;
    const kernels *const sets[] = {&emulated_kernels, NULL};
#else
    const kernels *const *sets = usable_kernels();
#endif
    pool *many = pool_new(3), *one = pool_new(1);
    for (int i = 0; sets[i]; i++) {
        for (int round = 0; round < 140; round++) {
            check_linear(sets[i], many, one, round);
            check_attention(sets[i], many, one, round);
            if (round % 4 == 0) check_delta_net(sets[i], many, one);
            if (round % 4 == 0) check_short_convolution(sets[i], one);
            if (round % 4 == 0) check_four_bit(sets[i], many, one, round);
            if (round % 4 == 0) check_coarsen(sets[i], many, one, round);
            if (round % 8 == 0) check_narrow(sets[i], many, one);
            if (round % 8 == 0) check_block_masses(sets[i], many, one);
            check_rows(sets[i], many, one, round);
            check_tower_rows(sets[i], many, one, round);
            if (round % 8 == 0) check_shorts(sets[i], many, one, round);
            if (round % 16 == 0) check_patch_attention(sets[i], many, one);
            while (owned_count) free(owned[--owned_count]);
        }
        puts(sets[i]->name);
    }
    pool_free(many);
    pool_free(one);
    return 0;
}
