/* The gated short convolution. It is a thousandth of a layer's arithmetic, so one thread does it all. */

/* Computes one token's output from the earlier inputs in `from`, and writes the inputs that the next needs to `to`. */
static ISA void convolve_token(const short_convolution_args *a, size_t token, const float *from, float *to) {
    size_t channels = a->channels, last = a->taps - 1;
    const float *b = a->bcx + token * 3 * channels, *c = b + channels, *x = c + channels;
    for (size_t i = 0; i < channels; i += TILE) {
        size_t left = channels - i;
        vec newest = v_mul(v_load_some(b + i, left), v_load_some(x + i, left));
        vec sum = v_mul(newest, v_load_some(a->weights + last * channels + i, left));
        for (size_t tap = 0; tap < last; tap++) {
            vec earlier = v_load_some(from + tap * channels + i, left);
            sum = v_fma(earlier, v_load_some(a->weights + tap * channels + i, left), sum);
            if (tap) v_store_some(to + (tap - 1) * channels + i, earlier, left);
        }
        v_store_some(to + (last - 1) * channels + i, newest, left);
        v_store_some(a->out + token * channels + i, v_mul(sum, v_load_some(c + i, left)), left);
    }
}

static int short_convolution(pool *p, const short_convolution_args *a) {
    (void)p;
    for (const segment *s = a->segments; s < a->segments + a->segment_count; s++)
        for (size_t t = 0; t < s->tokens; t++) convolve_token(a, s->first + t, (t ? s->to : s->from) + a->offset, s->to + a->offset);
    return 1;
}
