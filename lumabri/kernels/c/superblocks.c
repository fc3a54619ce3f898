/* Rounding weights to k4 or k5, in which a weight is `step * code + low`.
 *
 * Each block of 32 gets the step and the low with the least squared error among a few trials. Eight
 * blocks then share one f16 scale for their steps and one for their lows. The eight are worked on
 * side by side, so every sum is one chain over the columns, and the same on any processor.
 */
#include <stdatomic.h>

#include "pool.h"
#include "product.h"

#define EACH_BLOCK _Pragma("omp simd") for (int b = 0; b < SUPERBLOCK; b++)
#define EACH_COLUMN for (int i = 0; i < BLOCK; i++)

enum { LARGEST_FACTOR = 127, ROWS_PER_TASK = 8 };

typedef float by_block[SUPERBLOCK];

typedef struct {
    by_block x[BLOCK]; /* Each block's mean has been taken off, which shortens the least squares. */
    by_block mean, least, most;
    float top_code;
} superblock;

/* A choice of levels for each block. `low` is measured from the block's mean. */
typedef struct {
    by_block step, low;
    by_block explained; /* the part of the sum of squares that is not error */
} fit;

INLINE float per(float step) { return 1 / at_least(step, VANISHING); }

INLINE float nearest_code(float steps, float top_code) {
    return at_least(at_most(steps, top_code), 0) + ROUNDER - ROUNDER;
}

/* Blocks past the row's end are zeros. Returns whether every weight is small enough for f16 scales. */
INLINE int gather(const float *values, int blocks, superblock *s) {
    memset(s->x, 0, sizeof s->x);
    for (int b = 0; b < blocks; b++) EACH_COLUMN s->x[i][b] = values[b * BLOCK + i];
    by_block sum = {0};
    int32_t too_large[SUPERBLOCK] = {0}, any = 0;
    EACH_COLUMN EACH_BLOCK sum[b] += s->x[i][b], too_large[b] |= !(fabsf(s->x[i][b]) < 0x1p22f);
    EACH_BLOCK s->mean[b] = sum[b] / BLOCK, s->least[b] = s->most[b] = 0;
    EACH_COLUMN EACH_BLOCK {
        float x = s->x[i][b] -= s->mean[b];
        s->least[b] = at_most(x, s->least[b]), s->most[b] = at_least(x, s->most[b]);
    }
    for (int b = 0; b < SUPERBLOCK; b++) any |= too_large[b];
    return !any;
}

/* Takes the codes that `trial` gives, fits levels to them, and keeps those where they beat `best`. */
INLINE void try_levels(const superblock *restrict s, const fit *trial, fit *best) {
    by_block inverse, start, codes = {0}, squares = {0}, overlap = {0};
    EACH_BLOCK inverse[b] = per(trial->step[b]), start[b] = trial->low[b];
    EACH_COLUMN EACH_BLOCK {
        float code = nearest_code((s->x[i][b] - start[b]) * inverse[b], s->top_code);
        codes[b] += code, squares[b] += code * code, overlap[b] += code * s->x[i][b];
    }
    EACH_BLOCK {
        float mean_code = codes[b] / BLOCK;
        float step = overlap[b] / at_least(squares[b] - mean_code * codes[b], 0.5f);
        /* In a block that is all but flat, the rounding of its mean can make the step negative. */
        int is_better = (step > 0) & (step * overlap[b] > best->explained[b]);
        best->step[b] = is_better ? step : best->step[b];
        best->low[b] = is_better ? -step * mean_code : best->low[b];
        best->explained[b] = is_better ? step * overlap[b] : best->explained[b];
    }
}

/* Each trial moves the two end levels in from the extreme weights, by so many steps. */
INLINE fit best_fit(const superblock *s) {
    static const float insets[] = {-0.2f, 0.1f, 0.4f, 0.7f};
    enum { INSETS = sizeof insets / sizeof *insets };
    fit best = {0}, trial;
    for (int below = 0; below < INSETS; below++) {
        for (int above = 0; above < INSETS; above++) {
            EACH_BLOCK {
                trial.step[b] = (s->most[b] - s->least[b]) / (s->top_code + insets[below] + insets[above]);
                trial.low[b] = s->least[b] + insets[below] * trial.step[b];
            }
            try_levels(s, &trial, &best);
        }
    }
    try_levels(s, &best, &best);
    return best;
}

/* Rounds `wanted` to whole multiples of one f16, which it returns. */
INLINE uint16_t share_scale(by_block wanted, int8_t factors[SUPERBLOCK]) {
    float peak = 0;
    for (int b = 0; b < SUPERBLOCK; b++) peak = at_least(fabsf(wanted[b]), peak);
    uint16_t half = to_half(peak / LARGEST_FACTOR);
    half += from_half(half) * LARGEST_FACTOR < peak; /* Rounded up, so that no factor is too large. */
    float scale = from_half(half);
    EACH_BLOCK {
        factors[b] = (int8_t)round_even(wanted[b] * per(scale));
        wanted[b] = scale * factors[b];
    }
    return half;
}

typedef struct {
    float top_code;
    const float *values;
    int rows, blocks;
    const lk_superblocks *out;
    atomic_int failed;
} rounding;

static void round_superblock(rounding *job, size_t row, int first) {
    const lk_superblocks *out = job->out;
    int blocks = min_int(SUPERBLOCK, job->blocks - first);
    size_t block = row * job->blocks + first;
    size_t shared = row * ceil_div(job->blocks, SUPERBLOCK) + first / SUPERBLOCK;
    superblock s;
    s.top_code = job->top_code;
    if (!gather(job->values + block * BLOCK, blocks, &s)) {
        job->failed = 1;
        return;
    }
    fit best = best_fit(&s);

    /* As a step is rounded, the levels stretch about the block's mean, where most weights are. */
    by_block step, low;
    int8_t factors[SUPERBLOCK], min_factors[SUPERBLOCK];
    EACH_BLOCK step[b] = best.step[b];
    out->scales[shared] = share_scale(step, factors);
    EACH_BLOCK low[b] = s.mean[b] + best.low[b] * per(best.step[b]) * step[b];
    out->mins[shared] = share_scale(low, min_factors);

    by_block inverse;
    EACH_BLOCK inverse[b] = per(step[b]), low[b] -= s.mean[b];
    EACH_COLUMN EACH_BLOCK s.x[i][b] = nearest_code((s.x[i][b] - low[b]) * inverse[b], s.top_code);
    for (int b = 0; b < blocks; b++, block++) {
        out->factors[block] = factors[b], out->min_factors[block] = min_factors[b];
        EACH_COLUMN out->codes[block * BLOCK + i] = (uint8_t)s.x[i][b];
    }
}

static void round_rows(void *argument, int task, int thread) {
    (void)thread;
    rounding *job = argument;
    for (int row = task * ROWS_PER_TASK; row < min_int((task + 1) * ROWS_PER_TASK, job->rows); row++)
        for (int first = 0; first < job->blocks; first += SUPERBLOCK) round_superblock(job, row, first);
}

lk_status lk_quantize_superblocks(lk_format format, const float *values, int rows, int blocks,
                                  const lk_superblocks *out) {
    standard_floats();
    rounding job = {(1 << traits_of(format).bits) - 1, values, rows, blocks, out, 0};
    parallel(round_rows, &job, ceil_div(rows, ROWS_PER_TASK), pool_threads());
    return job.failed ? LK_NOT_FINITE : LK_OK;
}
