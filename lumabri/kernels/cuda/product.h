/* The matrix product on a GPU, which dense matrices and experts share.
 *
 * An output is a chain of fused multiply-adds, one for each part of its row, in order. The chain is
 * cheap. The integer dot products that feed it are nearly all of the work, and are exact in any
 * order. So a thread block takes one strip, and goes along it in rounds of 32 parts: every thread
 * turns one quad into terms, and then one thread for each output adds the round's terms to its chain.
 */
#pragma once
#include "formats.h"

enum {
    QUADS = BLOCK / 4,       /* the threads that share a part of a strip */
    ROUND = THREADS / QUADS, /* in parts */
};
static_assert(BATCH * BLOCK <= THREADS, "each output of each input needs a thread for its chain");

/* 32 columns of an input row, as peers send them. */
struct wire_block {
    float scale;
    uint32_t codes[BLOCK / 4];
};

/* A step of a chain adds term * (weight scale * input scale). Three thread blocks must fit in the
 * 64 KiB that a Turing multiprocessor has. */
__shared__ float4 terms[BATCH][ROUND][QUADS], weight_scales[ROUND][QUADS];
__shared__ float input_scales[BATCH][ROUND];

/* Where there are mins, the term has the weight's scale in it already. */
template <typename F> INLINE float weight_scale(const quad<F> *w, int half, int row) {
    return F::HAS_MINS ? 1.0f : factored<F>(w->scales, w->factors, half, row);
}

template <typename F> INLINE float4 quad_terms(const quad<F> *w, int half, const wire_block *input) {
    int sum_of_codes = 0, dots[4] = {};
#pragma unroll
    for (int step = 0; step < F::STEPS; step++) {
        int x = (int)__ldg(input->codes + half * F::STEPS + step);
        sum_of_codes = __dp4a(0x01010101, x, sum_of_codes);
#pragma unroll
        for (int row = 0; row < 4; row++) dots[row] = __dp4a((int)levels(w, half, row, step), x, dots[row]);
    }
    auto term = [=](int row) {
        float dot = (float)(dots[row] - F::OFFSET * sum_of_codes);
        if (!F::HAS_MINS) return dot;
        float min = factored<F>(w->mins, w->min_factors, half, row);
        return fmaf(dot, factored<F>(w->scales, w->factors, half, row), min * (float)sum_of_codes);
    };
    return make_float4(term(0), term(1), term(2), term(3));
}

/* Multiplies a strip by `count` inputs, at most BATCH. `input(i)` is the first block of one. Every
 * thread must call this. Thread t gets output t % BLOCK of input t / BLOCK, if there is one. */
template <typename F, typename Inputs>
INLINE float product(const uint8_t *strip, int blocks, Inputs input, int count) {
    int lane = threadIdx.x % QUADS, place = threadIdx.x / QUADS, half = place % F::PARTS;
    int output = threadIdx.x % BLOCK, chained = threadIdx.x / BLOCK, parts = blocks * F::PARTS;
    const uint8_t *panel = strip + lane / 4 * panel_bytes<F>(blocks);
    float sum = 0;

    quad<F> w = {};
    if (place < parts) load_quad(panel, blocks, place, lane % 4, &w);
#pragma unroll 1
    for (int first = 0; first < parts; first += ROUND) {
        int part = first + place;
        if (part + ROUND < parts) prefetch_quad<F>(panel, blocks, part + ROUND, lane % 4);
#pragma unroll 1
        for (int i = 0; i < count && part < parts; i++) {
            const wire_block *x = input(i) + part / F::PARTS;
            float scale = __ldg(&x->scale);
            terms[i][place][lane] = quad_terms(&w, half, x);
            if (lane == 0) input_scales[i][place] = scale;
        }
        weight_scales[place][lane] = make_float4(weight_scale(&w, half, 0), weight_scale(&w, half, 1),
                                                 weight_scale(&w, half, 2), weight_scale(&w, half, 3));
        if (part + ROUND < parts) load_quad(panel, blocks, part + ROUND, lane % 4, &w);
        __syncthreads();
        int steps = chained < count ? min_int(ROUND, parts - first) : 0;
#pragma unroll 8
        for (int step = 0; step < steps; step++) {
            float scale = ((const float *)weight_scales[step])[output] * input_scales[chained][step];
            sum = fmaf(((const float *)terms[chained][step])[output], scale, sum);
        }
        __syncthreads();
    }
    return sum;
}
