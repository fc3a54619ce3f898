/* One layer's routed experts in two launches, with the bits of c/experts.c.
 *
 * program.py compiles this for one model, and defines the shape and the other capitals. A grid's
 * x is a group of routes, so that groups which share weights run together and meet in the cache.
 */
#include "product.h"

enum { WIDTH_BLOCKS = (WIDTH + BLOCK - 1) / BLOCK, INNER_BLOCKS = (INNER + BLOCK - 1) / BLOCK };

/* Up to BATCH routes to one expert. runner.py has the same layout. */
struct group {
    const uint8_t *weights;
    int64_t count;
    int32_t rows[BATCH];
    float gates[BATCH];
};

INLINE const uint8_t *down_matrix(const uint8_t *weights) {
    return weights + 4 * INNER_BLOCKS * panel_bytes(WIDTH_BLOCKS);
}

INLINE float add_bias(const uint8_t *weights, int index, float x) {
    const uint8_t *biases = down_matrix(weights) + 2 * WIDTH_BLOCKS * panel_bytes(INNER_BLOCKS);
    return BIASED ? x + __ldg((const float *)biases + index) : x;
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
    __shared__ float results[BATCH][OUTPUTS];
    uint64_t thread = ((uint64_t)blockIdx.x * gridDim.y + blockIdx.y) * THREADS + threadIdx.x;
    for (; thread < words; thread += (uint64_t)gridDim.x * gridDim.y * THREADS) sums[thread] = 0;

    const group *routes = groups + blockIdx.x;
    const uint8_t *weights = routes->weights;
    int count = (int)routes->count, i = threadIdx.x / OUTPUTS, output = threadIdx.x % OUTPUTS;
    const uint8_t *panels = weights + blockIdx.y * PANELS * panel_bytes(WIDTH_BLOCKS);
    auto input = [=](int route) { return inputs + __ldg(routes->rows + route) * WIDTH_BLOCKS; };
    float result = product<WIDTH_BLOCKS>(panels, PANELS, input, count);
    results[i][output] = add_bias(weights, blockIdx.y * OUTPUTS + output, result);
    __syncthreads();

    bool activates = i < count && output < BLOCK;
    float *activated = results[i]; /* in the place of the gates */
    if (activates) activated[output] = activate(results[i][output], results[i][BLOCK + output]);
    __syncthreads();
    if (!activates) return;

    int peak_bits = 0;
    for (int c = 0; c < BLOCK; c++) peak_bits = max_int(peak_bits, magnitude_bits(activated[c]));
    wire_block *out = hidden + ((size_t)blockIdx.x * BATCH + i) * INNER_BLOCKS + blockIdx.y;
    ((int8_t *)out->codes)[output] = block_code(activated[output], float_of(peak_bits));
    if (output == 0) out->scale = block_scale(float_of(peak_bits));
}

/* Second half: 64 output columns of a group. The sums are integers, so groups may add to them in
 * any order. The last of the `words` counts the terms that did not fit. */
extern "C" __global__ void __launch_bounds__(THREADS, 3)
contract(const group *groups, const wire_block *hidden, uint64_t *sums, uint64_t words) {
    const group *routes = groups + blockIdx.x;
    const uint8_t *weights = routes->weights;
    int count = (int)routes->count, i = threadIdx.x / OUTPUTS, first = blockIdx.y * PANELS;
    const uint8_t *panels = down_matrix(weights) + first * panel_bytes(INNER_BLOCKS);
    hidden += (size_t)blockIdx.x * BATCH * INNER_BLOCKS;
    auto input = [=](int route) { return hidden + route * INNER_BLOCKS; };
    float y = product<INNER_BLOCKS>(panels, min_int(PANELS, 2 * WIDTH_BLOCKS - first), input, count);

    int column = blockIdx.y * OUTPUTS + threadIdx.x % OUTPUTS;
    if (i >= count || column >= WIDTH) return;
    float term = add_bias(weights, INNER_BLOCKS * OUTPUTS + column, y) * routes->gates[i];
    if (fits_fixed(term)) atomicAdd(sums + (size_t)routes->rows[i] * WIDTH + column, to_fixed(term));
    else atomicAdd(sums + words - 1, 1);
}
