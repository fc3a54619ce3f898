/* The steps of an expert that are not products, one value at a time. */
#pragma once
#include "scalar.h"

/* The activations. An absent limit is infinity. */

INLINE float swiglu(float gate, float up, float gate_limit, float up_limit) {
    gate = at_most(gate, gate_limit);
    return gate * logistic_f32(gate) * at_least(at_most(up, up_limit), -up_limit);
}

INLINE float gpt_oss_glu(float gate, float up, float gate_limit, float up_limit) {
    gate = at_most(gate, gate_limit);
    return gate * logistic_f32(1.702f * gate) * (at_least(at_most(up, up_limit), -up_limit) + 1);
}

INLINE float situ(float gate, float up, float gate_limit, float up_limit) {
    float soft_gate = gate_limit * tanh_f32(gate / gate_limit);
    return soft_gate * logistic_f32(gate) * (up_limit * tanh_f32(up / up_limit));
}

/* GELU in its tanh form, with no limits. (1 + tanh(z)) / 2 is the logistic function of 2z, and the
 * first constant is twice the root of 2 / pi. */
INLINE float gelu_glu(float gate, float up, float gate_limit, float up_limit) {
    (void)gate_limit, (void)up_limit;
    return gate * logistic_f32(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
}

/* Quantising a block. Magnitudes order as their bits do, with infinity and NaN on top, so the
 * peak is an integer maximum, and a non-finite input makes a non-finite scale. */

#define VANISHING 0x1p-100f

INLINE uint32_t magnitude_bits(float x) { return bits_of(x) & 0x7fffffff; }
INLINE float block_scale(float peak) { return peak < VANISHING ? 0.0f : peak / 127; }

INLINE int8_t block_code(float x, float peak) {
    int32_t code = round_even(x * (127 / peak));
    return (int8_t)(peak >= VANISHING && magnitude_bits(peak) < 0x7f800000 ? code : 0);
}

/* Fixed point: multiples of 2^-24. A term must be below 2^26, so that it rounds in a double. */

INLINE int fits_fixed(float x) { return fabsf(x) < 0x1p26f; }

INLINE int64_t to_fixed(float x) {
    double shifted = (double)x + 0x1.8p28;
    uint64_t bits;
    memcpy(&bits, &shifted, 8);
    return (int64_t)(bits - 0x41b8000000000000);
}
