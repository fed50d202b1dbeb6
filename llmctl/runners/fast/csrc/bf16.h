/* Products with bf16 weights, two tiles at a time. The including file defines:
     v_load_bf16  the first or the second column of a pair, as floats
     BF16_GROUP   how many tokens' sums of one tile fit in its registers
     PANEL_GROUP  how many tokens' sums of both tiles fit
     v_bf16_fma   optionally, what to use here in place of v_fma
   With WITH_BF16, the including file multiplies both columns at once, and gives its own version of the four
   definitions below. */

#ifndef v_bf16_fma
#define v_bf16_fma v_fma
#endif

#ifndef WITH_BF16
enum { WORDS_IN_PAIR = 2 }; /* The 32-bit words that two activations take. */
typedef vec bf16_weights;
INLINE vec v_dot_bf16(vec w, const float *x, vec sums) { return v_bf16_fma(w, v_splat(*x), sums); }
INLINE void round_to_bf16(float *out, const float *x, size_t size) { (void)out, (void)x, (void)size; }
#endif

enum { PANEL = 2, PAIR_BYTES = TILE * 4, SLICE = 512, TURN = 16 /* Pairs. */ };

/* The product of a panel, which is PANEL tiles: sums[tile][t][0..TILE) += the tile's columns times x[t]. */
typedef struct {
    const uint8_t *tiles[PANEL];
    size_t pairs;
    const float *x;
    size_t x_stride, tokens;
    float *sums;
    /* Where to prefetch, counted from each tile, and how far that moves for each pair. */
    size_t ahead, pace;
} panel;

/* Multiplies `tiles` of the panel's tiles by `count` tokens, from the token `first` on. */
INLINE void bf16_tiles(const panel *p, size_t first_tile, const int tiles, size_t first, const int count) {
    const float *x = p->x + first * p->x_stride;
    float *out = p->sums + (first_tile * p->tokens + first) * TILE;
    vec sums[PANEL][BF16_GROUP];
    UNROLLED for (int r = 0; r < tiles; r++)
        UNROLLED for (int t = 0; t < count; t++) sums[r][t] = v_load(out + (r * p->tokens + t) * TILE);
    for (size_t k = 0, ahead = p->ahead; k < p->pairs; k++, ahead += p->pace) {
        UNROLLED for (int r = 0; r < tiles; r++) prefetch_far((uintptr_t)p->tiles[first_tile + r] + ahead);
        UNROLLED for (int word = 0; word < WORDS_IN_PAIR; word++, x++) {
            bf16_weights w[PANEL];
            UNROLLED for (int r = 0; r < tiles; r++) w[r] = v_load_bf16(p->tiles[first_tile + r] + k * PAIR_BYTES, word);
            UNROLLED for (int t = 0; t < count; t++)
                UNROLLED for (int r = 0; r < tiles; r++) sums[r][t] = v_dot_bf16(w[r], x + t * p->x_stride, sums[r][t]);
        }
    }
    UNROLLED for (int r = 0; r < tiles; r++)
        UNROLLED for (int t = 0; t < count; t++) v_store(out + (r * p->tokens + t) * TILE, sums[r][t]);
}

/* Multiplies the panel by all of its `count` tokens. The tiles take short turns, so that both stream from memory. */
INLINE void bf16_in_turns(panel p, const int count) {
    for (size_t left = p.pairs; left; left -= p.pairs) {
        p.pairs = least(left, TURN);
        ROLLED for (size_t tile = 0; tile < PANEL; tile++) bf16_tiles(&p, tile, 1, 0, count);
        for (int r = 0; r < PANEL; r++) p.tiles[r] += p.pairs * PAIR_BYTES;
        p.x += p.pairs * WORDS_IN_PAIR;
    }
}

/* Multiplies the panel by `count` tokens: both tiles at once if their sums fit in registers, or else one at a time. */
INLINE void bf16_group(const panel *p, size_t first, const int count) {
    if (count <= PANEL_GROUP) bf16_tiles(p, 0, PANEL, first, count);
    else if (count <= BF16_GROUP && count <= FEW_BF16_TOKENS && p->tokens == (size_t)count) bf16_in_turns(*p, count);
    else if (count <= BF16_GROUP)
        for (size_t tile = 0; tile < PANEL; tile++) bf16_tiles(p, tile, 1, first, count);
}

/* Multiplies one slice of the panel's columns by every token, in groups of nearly equal size. A lone group prefetches
   just ahead of itself. Several groups each prefetch a part of the next slice, which starts `next` bytes on, so that
   memory is kept busy for as long as the arithmetic lasts. */
static ISA void bf16_slice(panel p, size_t next) {
    size_t groups = whole(p.tokens, BF16_GROUP);
    p.ahead = groups == 1 ? WEIGHTS_AHEAD : next;
    if (p.tokens <= FEW_BF16_TOKENS) p.ahead = PANEL_AHEAD * whole(p.tokens, FEW_TOKENS);
    p.pace = whole(PAIR_BYTES, groups);
    for (size_t t = 0, count; groups; t += count, groups--, p.ahead += p.pace * p.pairs) {
        switch (count = whole(p.tokens - t, groups)) {
        case 1: bf16_group(&p, t, 1); break;
        case 2: bf16_group(&p, t, 2); break;
        case 3: bf16_group(&p, t, 3); break;
        case 4: bf16_group(&p, t, 4); break;
        case 5: bf16_group(&p, t, 5); break;
        case 6: bf16_group(&p, t, 6); break;
        case 7: bf16_group(&p, t, 7); break;
        default: bf16_group(&p, t, 8);
        }
    }
}

/* Multiplies a panel by every token. It takes a slice of the columns at a time, so that the slice stays in the cache
   for every group of tokens. */
static ISA void bf16_panel(panel p) {
    size_t pairs = p.pairs, slices = whole(pairs, SLICE);
    for (size_t left = pairs; slices; left -= p.pairs, slices--) {
        p.pairs = whole(left, slices);
        bf16_slice(p, (slices > 1 ? p.pairs : p.pairs + (PANEL - 1) * pairs) * PAIR_BYTES);
        for (int r = 0; r < PANEL; r++) p.tiles[r] += p.pairs * PAIR_BYTES;
        p.x += p.pairs * WORDS_IN_PAIR;
    }
}
