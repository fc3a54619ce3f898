/* The matrix product on a GPU, over the panels that c/formats.h describes.
 *
 * An output is a chain of fused multiply-adds, one for each block of 32 columns, in order. The
 * chain is cheap. The integer dot products that feed it are nearly all of the work, and are exact
 * in any order. So a thread block takes four panels, and goes along them in rounds of 16 blocks:
 * every thread turns four rows of one block into terms, and then one thread for each output adds
 * the round's terms to its chain.
 */
#pragma once
#include "device.h"
#include "expert_math.h"

enum {
    PANELS = 4,
    OUTPUTS = PANELS * LANES,
    QUADS = OUTPUTS / 4,               /* the threads that share a block, four rows to each */
    ROUND = THREADS / QUADS,           /* in blocks */
    STEPS = FORMAT == LK_Q8 ? 8 : 4,   /* of 64 bytes, in one block of a panel */
    SCALE_BYTES = FORMAT == LK_MXFP4 ? 1 : 2,
};
static_assert(THREADS == BATCH * OUTPUTS, "each thread ends with one output of one input");

/* 32 columns of an input row, as peers send them. */
struct wire_block {
    float scale;
    uint32_t codes[BLOCK / 4];
};

/* Four rows of one block of weights. */
struct piece {
    uint4 steps[STEPS];
    uint2 scales;
};

/* A round's terms. Three thread blocks must fit in the 64 KiB that a Turing multiprocessor has. */
__shared__ float4 dots[BATCH][ROUND][QUADS], weight_scales[ROUND][QUADS];
__shared__ float input_scales[BATCH][ROUND];

INLINE constexpr int scales_bytes(int blocks) {
    return (blocks * LANES * SCALE_BYTES + 63) / 64 * 64;
}

INLINE constexpr size_t panel_bytes(int blocks) {
    return scales_bytes(blocks) + (size_t)blocks * STEPS * 64;
}

/* Nothing here waits for what it loads, so the caller's next steps hide the latency. */
INLINE void load_piece(const uint8_t *panel, int blocks, int block, int quad, piece *into) {
    const uint4 *tile = (const uint4 *)(panel + scales_bytes(blocks)) + block * STEPS * 4;
#pragma unroll
    for (int step = 0; step < STEPS; step++) into->steps[step] = __ldg(tile + 4 * step + quad);
    if (FORMAT == LK_MXFP4) into->scales.x = __ldg((const uint32_t *)panel + 4 * block + quad);
    else into->scales = __ldg((const uint2 *)panel + 4 * block + quad);
}

/* Keeps memory busy during a round's arithmetic. A second piece would not fit in registers.
 * Between them, a panel's four threads name each 32-byte sector of the block. */
INLINE void prefetch_piece(const uint8_t *panel, int blocks, int block, int quad) {
    const uint8_t *tile = panel + scales_bytes(blocks) + block * STEPS * 64;
#pragma unroll
    for (int line = 0; line < STEPS / 2; line++) prefetch(tile + 128 * line + 32 * quad);
}

/* Scales are asked for a round sooner, since the compiler moves their load a round forward. */
INLINE void prefetch_scales(const uint8_t *panel, int blocks, int block) {
    if (block < blocks) prefetch(panel + block * LANES * SCALE_BYTES);
}

INLINE float weight_scale(const piece *w, int row) {
    if (FORMAT == LK_MXFP4) /* its levels are doubled */
        return float_of((w->scales.x >> 8 * row & 0xff) << 23) * 0.5f;
    return from_half((uint16_t)((row < 2 ? w->scales.x : w->scales.y) >> 16 * (row % 2)));
}

INLINE uint32_t word_of(uint4 step, int row) {
    return row == 0 ? step.x : row == 1 ? step.y : row == 2 ? step.z : step.w;
}

/* Looks four codes up in a table of eight bytes below 128, and adds their products with `x`.
 * Codes from 8 on add nothing, because they get a byte's sign. */
INLINE int dot_levels(uint64_t table, uint32_t codes, uint32_t x, int sum) {
    return __dp4a((int)permute((uint32_t)table, (uint32_t)(table >> 32), codes), (int)x, sum);
}

INLINE int dot(const piece *w, int row, const uint32_t x[BLOCK / 4]) {
    int sum = 0, opposed = 0;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t word = word_of(w->steps[step], row), flipped = word ^ 0x88888888;
        if (FORMAT == LK_Q8) {
            sum = __dp4a((int)word, (int)x[step], sum);
            continue;
        }
        /* In both 4-bit formats, the first eight levels have one sign and the rest the other. */
        sum = dot_levels(FIRST_MAGNITUDES, word, x[2 * step], sum);
        sum = dot_levels(FIRST_MAGNITUDES, word >> 16, x[2 * step + 1], sum);
        opposed = dot_levels(LAST_MAGNITUDES, flipped, x[2 * step], opposed);
        opposed = dot_levels(LAST_MAGNITUDES, flipped >> 16, x[2 * step + 1], opposed);
    }
    return FIRST_SIGN * (sum - opposed);
}

INLINE float4 dot_rows(const piece *w, const wire_block *input) {
    uint32_t x[BLOCK / 4];
#pragma unroll
    for (int i = 0; i < BLOCK / 4; i += 2) {
        uint32_t a = __ldg(input->codes + i), b = __ldg(input->codes + i + 1);
        /* A word's nibbles are the columns 0 4 1 5 2 6 3 7. Reordering the input is cheaper. */
        x[i] = FORMAT == LK_Q8 ? a : permute(a, b, 0x5140);
        x[i + 1] = FORMAT == LK_Q8 ? b : permute(a, b, 0x7362);
    }
    return make_float4(dot(w, 0, x), dot(w, 1, x), dot(w, 2, x), dot(w, 3, x));
}

/* Multiplies `panels` panels, at most PANELS, by `count` inputs, at most BATCH. `input(i)` is the
 * first block of one. Every thread must call this. Thread t gets output t % OUTPUTS of input
 * t / OUTPUTS, if there is such an output. */
template <int BLOCKS, typename Inputs>
INLINE float product(const uint8_t *matrix, int panels, Inputs input, int count) {
    int quad = threadIdx.x % QUADS, place = threadIdx.x / QUADS;
    int output = threadIdx.x % OUTPUTS, chained = threadIdx.x / OUTPUTS;
    const uint8_t *panel = matrix + min_int(quad / 4, panels - 1) * panel_bytes(BLOCKS);
    float sum = 0;

    piece w = {};
    if (place < BLOCKS) load_piece(panel, BLOCKS, place, quad % 4, &w);
    prefetch_scales(panel, BLOCKS, place + ROUND);
#pragma unroll 1
    for (int first = 0; first < BLOCKS; first += ROUND) {
        int block = first + place;
        if (block + ROUND < BLOCKS) prefetch_piece(panel, BLOCKS, block + ROUND, quad % 4);
        prefetch_scales(panel, BLOCKS, block + 2 * ROUND);
#pragma unroll 1
        for (int i = 0; i < count && block < BLOCKS; i++) {
            float scale = __ldg(&input(i)[block].scale);
            dots[i][place][quad] = dot_rows(&w, input(i) + block);
            if (quad == 0) input_scales[i][place] = scale;
        }
        weight_scales[place][quad] = make_float4(weight_scale(&w, 0), weight_scale(&w, 1),
                                                 weight_scale(&w, 2), weight_scale(&w, 3));
        if (block + ROUND < BLOCKS) load_piece(panel, BLOCKS, block + ROUND, quad % 4, &w);
        __syncthreads();
        if (chained < count) {
#pragma unroll
            for (int b = 0; b < ROUND; b++) {
                if (BLOCKS % ROUND && first + b >= BLOCKS) break;
                float scale = ((const float *)weight_scales[b])[output] * input_scales[chained][b];
                sum = fmaf(((const float *)dots[chained][b])[output], scale, sum);
            }
        }
        __syncthreads();
    }
    return sum;
}
