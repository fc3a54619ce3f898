/* One layer's routed experts in two launches, with the bits of c/experts.c.
 *
 * program.py compiles this for one model, and defines its shape and its formats, GATE, UP and DOWN.
 * A grid's x is a group of routes, so that groups which share weights run together and meet in the
 * cache.
 */
#include "product.h"

enum { WIDTH_BLOCKS = (WIDTH + BLOCK - 1) / BLOCK, INNER_BLOCKS = (INNER + BLOCK - 1) / BLOCK };

/* Up to BATCH routes to one expert. experts.py has the same layout. */
struct group {
    const uint8_t *weights;
    int64_t count;
    int32_t rows[BATCH];
    float gates[BATCH];
};

/* An expert has a gate strip and an up strip in turn, then the down matrix, and then any biases. */
INLINE const uint8_t *gate_strip(const uint8_t *weights, int number) {
    return weights + number * (strip_bytes<GATE>(WIDTH_BLOCKS) + strip_bytes<UP>(WIDTH_BLOCKS));
}

INLINE const uint8_t *down_strip(const uint8_t *weights, int number) {
    return gate_strip(weights, INNER_BLOCKS) + number * strip_bytes<DOWN>(INNER_BLOCKS);
}

/* The biases are in the order of the strips. */
INLINE float add_bias(const uint8_t *weights, int strip, float x) {
    int index = strip * BLOCK + threadIdx.x % BLOCK;
    return BIASED ? x + load<float>(down_strip(weights, WIDTH_BLOCKS), index) : x;
}

INLINE float activate(float gate, float up) {
    float gate_limit = float_of(GATE_LIMIT_BITS), up_limit = float_of(UP_LIMIT_BITS);
    if (ACTIVATION == LK_SWIGLU) return swiglu(gate, up, gate_limit, up_limit);
    if (ACTIVATION == LK_GPT_OSS) return gpt_oss_glu(gate, up, gate_limit, up_limit);
    if (ACTIVATION == LK_GELU) return gelu_glu(gate, up, gate_limit, up_limit);
    return situ(gate, up, gate_limit, up_limit);
}

/* First half: block y of a group's hidden rows, from a gate strip and an up strip.
 * It also clears the `words` sums, which saves a launch. */
extern "C" __global__ void __launch_bounds__(THREADS, 3)
expand(const group *groups, const wire_block *inputs, wire_block *hidden, uint64_t *sums,
       uint64_t words) {
    __shared__ float activated[BATCH][BLOCK];
    uint64_t thread = ((uint64_t)blockIdx.x * gridDim.y + blockIdx.y) * THREADS + threadIdx.x;
    for (; thread < words; thread += (uint64_t)gridDim.x * gridDim.y * THREADS) sums[thread] = 0;

    const group *routes = groups + blockIdx.x;
    const uint8_t *weights = routes->weights;
    int count = (int)routes->count, i = threadIdx.x / BLOCK, output = threadIdx.x % BLOCK;
    auto input = [=](int route) { return inputs + __ldg(routes->rows + route) * WIDTH_BLOCKS; };
    const uint8_t *strip = gate_strip(weights, blockIdx.y);
    float gate = product<GATE>(strip, WIDTH_BLOCKS, input, count);
    float up = product<UP>(strip + strip_bytes<GATE>(WIDTH_BLOCKS), WIDTH_BLOCKS, input, count);
    gate = add_bias(weights, 2 * blockIdx.y, gate), up = add_bias(weights, 2 * blockIdx.y + 1, up);
    if (i < count) activated[i][output] = activate(gate, up);
    __syncthreads();
    if (i >= count) return;

    int peak_bits = 0;
    for (int c = 0; c < BLOCK; c++) peak_bits = max_int(peak_bits, magnitude_bits(activated[i][c]));
    wire_block *out = hidden + ((size_t)blockIdx.x * BATCH + i) * INNER_BLOCKS + blockIdx.y;
    ((int8_t *)out->codes)[output] = block_code(activated[i][output], float_of(peak_bits));
    if (output == 0) out->scale = block_scale(float_of(peak_bits));
}

/* Second half: 32 output columns of a group. The sums are integers, so groups may add to them in
 * any order. The last of the `words` counts the terms that did not fit. */
extern "C" __global__ void __launch_bounds__(THREADS, 3)
contract(const group *groups, const wire_block *hidden, uint64_t *sums, uint64_t words) {
    const group *routes = groups + blockIdx.x;
    const uint8_t *weights = routes->weights;
    int count = (int)routes->count, i = threadIdx.x / BLOCK;
    hidden += (size_t)blockIdx.x * BATCH * INNER_BLOCKS;
    auto input = [=](int route) { return hidden + route * INNER_BLOCKS; };
    float y = product<DOWN>(down_strip(weights, blockIdx.y), INNER_BLOCKS, input, count);

    int column = blockIdx.y * BLOCK + threadIdx.x % BLOCK;
    if (i >= count || column >= WIDTH) return;
    float term = add_bias(weights, 2 * INNER_BLOCKS + blockIdx.y, y) * routes->gates[i];
    if (fits_fixed(term)) atomicAdd(sums + (size_t)routes->rows[i] * WIDTH + column, to_fixed(term));
    else atomicAdd(sums + words - 1, 1);
}
