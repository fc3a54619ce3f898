/* The matrix product that dense layers and experts share. */
#pragma once
#include "expert_math.h"
#include "formats.h"

/* 32 columns of an input row: as peers send them, and as the product reads them. The f32 format
 * has 32 plain floats in place of either. */
typedef struct {
    float scale;
    int8_t codes[BLOCK];
} wire_block;

typedef struct {
    wire_block wire;
    int32_t correction; /* -128 times the sum of the codes; see lanes.h */
    float sum, half_sums[2]; /* of all the codes; of the first 16, and of the last */
} input_block;

INLINE size_t input_block_bytes(lk_format format) {
    return format == LK_F32 ? BLOCK * sizeof(float) : sizeof(input_block);
}

INLINE void add_up(input_block *block) {
    int32_t sums[2] = {0, 0};
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < BLOCK / 2; i++) sums[half] += block->wire.codes[half * BLOCK / 2 + i];
        block->half_sums[half] = (float)sums[half];
    }
    block->sum = (float)(sums[0] + sums[1]);
    block->correction = -128 * (sums[0] + sums[1]);
}

extern const int8_t q4_levels[16], mxfp4_levels[16];

/* Turns `width` floats into input blocks, padding the last. */
void prepare_input(lk_format format, const float *x, int width, uint8_t *input);

/* The same from a row as it travels, which a stranger may have made. */
size_t encoded_row_bytes(lk_format format, int width);
int are_rows_valid(lk_format format, const uint8_t *encoded, size_t rows, int width);
void decode_input(lk_format format, const uint8_t *encoded, int width, uint8_t *input);

enum { AHEAD_BYTES = 1024 }; /* how far ahead of its turn a lone input asks for a line of weights */
enum { BATCH = 96 }; /* the most inputs that meet a strip at once */

/* out[i][0..32) = strip * inputs[i]. Meanwhile, the strip at `next` is brought into the cache. */
void strip_product(lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks,
                   const uint8_t *const inputs[], int count, float *out, size_t out_stride);
void kept_strip_product(lk_coding coding, const uint8_t *strip, const uint8_t *next, int blocks,
                        const uint8_t *const inputs[], int count, float *out, size_t out_stride);
