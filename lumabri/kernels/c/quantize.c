/* From floats to codes and scales: for input rows on every call, and for weights once. */
#include <stdatomic.h>

#include "pool.h"
#include "product.h"
#include "sums.h"

/* Fitted by Lloyd's method to blocks of normal samples, each scaled so that its largest magnitude
 * lands near -127. Even steps would waste levels on the tails. */
const int8_t q4_levels[16] = {-127, -100, -79, -61, -47, -34, -21, -9, 2, 13, 24, 35, 49, 64, 82, 107};

/* E2M1, doubled to make it whole. */
const int8_t mxfp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

const int8_t *lk_levels(lk_format format) { return format == LK_Q4 ? q4_levels : mxfp4_levels; }

INLINE float peak_of(const float x[BLOCK]) {
    uint32_t peak = 0;
    for (int i = 0; i < BLOCK; i++) peak = magnitude_bits(x[i]) > peak ? magnitude_bits(x[i]) : peak;
    return float_of(peak);
}

/* Input rows */

INLINE void quantize_block(const float *restrict x, int available, wire_block *restrict out) {
    float padded[BLOCK];
    if (available < BLOCK) {
        for (int i = 0; i < BLOCK; i++) padded[i] = i < available ? x[i] : 0;
        x = padded;
    }
    float peak = peak_of(x);
    out->scale = block_scale(peak);
#pragma omp simd
    for (int i = 0; i < BLOCK; i++) out->codes[i] = block_code(x[i], peak);
}

void prepare_input(lk_format format, const float *x, int width, uint8_t *input) {
    int blocks = ceil_div(width, BLOCK);
    if (format == LK_F32) {
        memcpy(input, x, (size_t)width * sizeof *x);
        memset(input + (size_t)width * sizeof *x, 0, (size_t)(blocks * BLOCK - width) * sizeof *x);
        return;
    }
    for (int b = 0; b < blocks; b++) {
        input_block *block = (input_block *)input + b;
        quantize_block(x + b * BLOCK, width - b * BLOCK, &block->wire);
        add_up(block);
    }
}

void lk_encode_rows(const float *x, int rows, int width, uint8_t *encoded) {
    standard_floats();
    wire_block *block = (wire_block *)encoded;
    for (int row = 0; row < rows; row++, x += width)
        for (int column = 0; column < width; column += BLOCK)
            quantize_block(x + column, width - column, block++);
}

size_t encoded_row_bytes(lk_format format, int width) {
    return format == LK_F32 ? width * sizeof(float) : ceil_div(width, BLOCK) * sizeof(wire_block);
}

/* Other rows would not give the same bits everywhere. */
int are_rows_valid(lk_format format, const uint8_t *encoded, size_t rows, int width) {
    int plain = format == LK_F32, valid = 1;
    size_t items = rows * (plain ? width : ceil_div(width, BLOCK));
    for (size_t i = 0; i < items; i++, encoded += plain ? sizeof(float) : sizeof(wire_block)) {
        float value_or_scale;
        memcpy(&value_or_scale, encoded, sizeof(float));
        valid &= fabsf(value_or_scale) < INFINITY;
        for (int c = 0; !plain && c < BLOCK; c++) valid &= encoded[sizeof(float) + c] != 0x80;
    }
    return valid;
}

void decode_input(lk_format format, const uint8_t *encoded, int width, uint8_t *input) {
    int blocks = ceil_div(width, BLOCK);
    if (format == LK_F32) {
        memset(input, 0, blocks * input_block_bytes(format));
        memcpy(input, encoded, encoded_row_bytes(format, width));
        return;
    }
    for (int b = 0; b < blocks; b++) {
        input_block *block = (input_block *)input + b;
        memcpy(&block->wire, encoded + b * sizeof(wire_block), sizeof(wire_block));
        add_up(block);
    }
}

/* Weights. Codes are chosen against the scale as f16 stores it. */

typedef struct {
    lk_format format;
    const float *values;
    size_t blocks;
    int8_t *codes;
    uint16_t *scales;
    int8_t nearest[512]; /* the q4 code for each half step from -128 */
    atomic_int failed;
} weights_job;

enum { BLOCKS_PER_TASK = 1024 };

INLINE float reciprocal(float scale) { return scale == 0 ? 0 : 1 / scale; }

static uint16_t quantize_q8(const float *restrict x, float peak, int8_t *restrict codes) {
    uint16_t scale = to_half(peak / 127);
    float inverse = reciprocal(from_half(scale));
    for (int i = 0; i < BLOCK; i++)
        codes[i] = (int8_t)round_even(at_least(at_most(x[i] * inverse, 127), -127));
    return scale;
}

INLINE void nearest_codes(const weights_job *job, const float *x, float inverse, int8_t *codes) {
    int32_t steps[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        steps[i] = (int32_t)at_least(at_most(x[i] * inverse * 2 + 256, 511), 0);
    for (int i = 0; i < BLOCK; i++) codes[i] = job->nearest[steps[i]];
}

/* Tries several places for the largest weight, and fits the scale to each by least squares. */
static uint16_t quantize_q4(const weights_job *job, const float *x, float peak, int8_t *codes) {
    static const float places[] = {-127, -121, -133, -115, -139, -109, -145, -103, 109, 115, 121};
    float extreme = peak, best_fit = 0, best_scale = 0;
    for (int i = 0; i < BLOCK; i++) extreme = x[i] == -peak ? -peak : extreme;

    for (size_t p = 0; p < sizeof places / sizeof *places && peak >= VANISHING; p++) {
        float levels[BLOCK];
        nearest_codes(job, x, places[p] / extreme, codes);
        for (int i = 0; i < BLOCK; i++) levels[i] = q4_levels[codes[i]];
        float overlap = dot_of(x, levels, BLOCK), scale = overlap / dot_of(levels, levels, BLOCK);
        if (overlap * scale > best_fit) best_fit = overlap * scale, best_scale = scale;
    }
    uint16_t scale = to_half(best_scale);
    nearest_codes(job, x, reciprocal(from_half(scale)), codes);
    return scale;
}

static void quantize_some(void *argument, int task, int thread) {
    (void)thread;
    weights_job *job = argument;
    size_t first = (size_t)task * BLOCKS_PER_TASK;
    for (size_t b = first; b < first + BLOCKS_PER_TASK && b < job->blocks; b++) {
        const float *x = job->values + b * BLOCK;
        float peak = peak_of(x);
        if (!(peak < 0x1p22f)) job->failed = 1; /* its scale would not fit in f16 */
        else if (job->format == LK_Q8) job->scales[b] = quantize_q8(x, peak, job->codes + b * BLOCK);
        else job->scales[b] = quantize_q4(job, x, peak, job->codes + b * BLOCK);
    }
}

lk_status lk_quantize_weights(lk_format format, const float *values, size_t blocks, int8_t *codes,
                              uint16_t *scales) {
    standard_floats();
    weights_job job = {format, values, blocks, codes, scales, {0}, 0};
    for (int step = 0, code = 0; step < 512; step++) {
        if (code < 15 && step - 256 >= q4_levels[code] + q4_levels[code + 1]) code++;
        job.nearest[step] = (int8_t)code;
    }
    int tasks = (int)((blocks + BLOCKS_PER_TASK - 1) / BLOCKS_PER_TASK);
    parallel(quantize_some, &job, tasks, pool_threads());
    return job.failed ? LK_NOT_FINITE : LK_OK;
}
