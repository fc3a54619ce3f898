/* out[rows][matrix->rows] = x[rows][matrix->cols] times the matrix, transposed. */
#include <stdlib.h>

#include "pool.h"
#include "product.h"

typedef struct {
    const lk_matrix *band; /* of the matrix: rows that have one format */
    int band_rows, out_stride;
    const float *x;
    float *out;
    int rows, blocks, batches;
    uint8_t *inputs;
    size_t input_bytes;
} matmul_job;

static void prepare_batch(void *argument, int batch, int thread) {
    (void)thread;
    const matmul_job *job = argument;
    int cols = job->band->cols;
    for (int row = batch * BATCH; row < min_int(job->rows, (batch + 1) * BATCH); row++)
        prepare_input(job->band->coding.format, job->x + (size_t)row * cols, cols,
                      job->inputs + row * job->input_bytes);
}

/* One strip against one batch. Consecutive tasks keep the batch and walk through the strips. */
static void multiply_strip(void *argument, int task, int thread) {
    (void)thread;
    const matmul_job *job = argument;
    const lk_matrix *band = job->band;
    int strips = ceil_div(job->band_rows, BLOCK), batch = task / strips, strip = task % strips;
    int first = (int)((int64_t)job->rows * batch / job->batches);
    int count = (int)((int64_t)job->rows * (batch + 1) / job->batches) - first;

    const uint8_t *inputs[BATCH];
    for (int i = 0; i < count; i++) inputs[i] = job->inputs + (first + i) * job->input_bytes;
    size_t bytes = strip_bytes(band->coding.format, job->blocks);
    const uint8_t *weights = band->panels + strip * bytes;
    float *out = job->out + (size_t)first * job->out_stride + strip * BLOCK;

    float results[BATCH][BLOCK];
    strip_product(band->coding, weights, weights + bytes, job->blocks, inputs, count, *results, BLOCK);
    int outputs = job->band_rows - strip * BLOCK;
    for (int i = 0; i < count; i++, out += job->out_stride) {
        if (outputs >= BLOCK) memcpy(out, results[i], sizeof *results);
        else memcpy(out, results[i], (size_t)outputs * sizeof(float));
    }
}

lk_status lk_matmul(const lk_matrix *matrix, const float *x, int rows, float *out) {
    standard_floats();
    int blocks = ceil_div(matrix->cols, BLOCK), batches = ceil_div(rows, BATCH);
    matmul_job job = {.out_stride = matrix->rows, .x = x, .out = out, .rows = rows, .blocks = blocks, .batches = batches};
    for (job.band = matrix; job.band; job.out += job.band_rows, job.band = job.band->below) {
        job.band_rows = job.band->rows - (job.band->below ? job.band->below->rows : 0);
        size_t input_bytes = blocks * input_block_bytes(job.band->coding.format);
        if (input_bytes != job.input_bytes) { /* all formats but f32 read the same inputs */
            free(job.inputs);
            job.input_bytes = input_bytes, job.inputs = malloc(rows * input_bytes);
            if (!job.inputs) return LK_NO_MEMORY;
            parallel(prepare_batch, &job, batches, pool_threads());
        }
        parallel(multiply_strip, &job, batches * ceil_div(job.band_rows, BLOCK), pool_threads());
    }
    free(job.inputs);
    return LK_OK;
}
