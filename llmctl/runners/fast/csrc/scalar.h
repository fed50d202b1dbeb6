/* Number formats, one value at a time. */
#ifndef LLMCTL_SCALAR_H
#define LLMCTL_SCALAR_H

#include <string.h>

#include "kernels.h"

/* Adding this to a small float rounds it, and leaves the integer in the low bits. */
#define ROUNDER 12582912.0f

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* Returns the 32 bits at an address, to be broadcast: four int8 activations, or two bf16 ones. */
INLINE int32_t word_at(const void *address) {
    int32_t word;
    memcpy(&word, address, 4);
    return word;
}

INLINE float from_half(uint16_t half) {
    uint32_t size = (uint32_t)(half & 0x7fff) << 13;
    float value = size >= 0x0f800000 ? float_of(size | 0x7f800000) : float_of(size) * 0x1p112f;
    return float_of(bits_of(value) | (uint32_t)(half & 0x8000) << 16);
}

/* Converts a float to fp16. It rounds to nearest, with ties to even. */
INLINE uint16_t to_half(float value) {
    uint32_t size = bits_of(value) & 0x7fffffff, half;
    if (size >= 0x47800000) half = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    else if (size < 0x38800000) half = bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* Subnormal. */
    else half = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

/* Rounds half a block of activations to int8, and returns its scale. Plain loops, which compilers vectorise. */
INLINE float quantise_half(const float *x, int8_t *out) {
    int32_t top = 0; /* Compared as integers, a NaN is the largest, and so spoils the scale and is not lost. */
    for (int i = 0; i < BLOCK / 2; i++) {
        int32_t size = (int32_t)(bits_of(x[i]) & 0x7fffffff);
        top = size > top ? size : top;
    }
    float scale = float_of((uint32_t)top) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    int8_t rounded[BLOCK / 2];
    for (int i = 0; i < BLOCK / 2; i++) rounded[i] = (int8_t)(bits_of(x[i] * inverse + ROUNDER) & 0xff);
    memcpy(out, rounded, sizeof rounded);
    return scale;
}

#endif
