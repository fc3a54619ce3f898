/* out[rows][matrix->rows] = x[rows][matrix->cols] times the matrix, transposed. */
#include <stdatomic.h>

#include "pool.h"
#include "product.h"
#include "scratch.h"

/* Rows come as floats, or as they travel between peers. */
typedef struct {
    const uint8_t *bytes;
    size_t row_bytes;
    int is_encoded;
} input_rows;

typedef struct {
    const lk_matrix *band; /* of the matrix: rows that have one format */
    int band_rows, out_stride;
    input_rows x;
    float *out;
    int rows, blocks, batches;
    uint8_t *inputs;
    size_t input_bytes;
} matmul_job;

static void prepare_rows(void *argument, int first, int count) {
    const matmul_job *job = argument;
    int cols = job->band->cols;
    lk_format format = job->band->coding.format;
    for (int row = first; row < first + count; row++) {
        const uint8_t *given = job->x.bytes + row * job->x.row_bytes;
        uint8_t *input = job->inputs + row * job->input_bytes;
        if (job->x.is_encoded) decode_input(format, given, cols, input);
        else prepare_input(format, (const float *)given, cols, input);
    }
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

/* `thread` is the caller's place in the pool, where several threads multiply a matrix each. */
static lk_status multiply_matrix(const lk_matrix *matrix, input_rows x, int rows, float *out, int thread) {
    standard_floats();
    int blocks = ceil_div(matrix->cols, BLOCK), batches = ceil_div(rows, BATCH);
    matmul_job job = {.out_stride = matrix->rows, .x = x, .out = out, .rows = rows, .blocks = blocks, .batches = batches};
    static spare kept[MAX_THREADS];
    for (job.band = matrix; job.band; job.out += job.band_rows, job.band = job.band->below) {
        job.band_rows = job.band->rows - (job.band->below ? job.band->below->rows : 0);
        size_t input_bytes = blocks * input_block_bytes(job.band->coding.format);
        if (input_bytes != job.input_bytes) { /* all formats but f32 read the same inputs */
            if (job.inputs) give_back(kept + thread, job.inputs);
            job.input_bytes = input_bytes, job.inputs = borrow(kept + thread, rows * input_bytes);
            if (!job.inputs) return LK_NO_MEMORY;
            parallel_rows(prepare_rows, &job, rows);
        }
        parallel(multiply_strip, &job, batches * ceil_div(job.band_rows, BLOCK), pool_threads());
    }
    if (job.inputs) give_back(kept + thread, job.inputs);
    return LK_OK;
}

static input_rows float_rows(const float *x, int cols) {
    return (input_rows){(const uint8_t *)x, cols * sizeof *x, 0};
}

lk_status lk_matmul(const lk_matrix *matrix, const float *x, int rows, float *out) {
    return multiply_matrix(matrix, float_rows(x, matrix->cols), rows, out, 0);
}

/* Many small products at once: each head, or group of heads, has a matrix of its own. */

typedef struct {
    const lk_matrix *matrices;
    input_rows x;
    float *out;
    int rows;
    atomic_int status;
} groups_job;

static void multiply_group(void *argument, int group, int thread) {
    groups_job *job = argument;
    const lk_matrix *matrix = job->matrices + group;
    size_t row = (size_t)group * job->rows;
    input_rows x = job->x;
    x.bytes += row * x.row_bytes;
    lk_status status = multiply_matrix(matrix, x, job->rows, job->out + row * matrix->rows, thread);
    if (status) job->status = status;
}

/* The matrices have one shape. `x` is [groups][rows][cols], and `out` is [groups][rows][outputs].
 * Threads split the groups if there are enough of them, and else each product. */
static lk_status multiply_groups(const lk_matrix *matrices, int groups, input_rows x, int rows, float *out) {
    groups_job job = {matrices, x, out, rows, LK_OK};
    parallel(multiply_group, &job, groups, groups >= 2 * pool_threads() ? pool_threads() : 1);
    return job.status;
}

lk_status lk_matmul_groups(const lk_matrix *matrices, int groups, const float *x, int rows,
                           float *out) {
    return multiply_groups(matrices, groups, float_rows(x, matrices->cols), rows, out);
}

/* The same for a call that may come from a stranger. The matrices are all f32, or none is.
 * A NaN's bits differ between processors, so no result may have one. */
lk_status lk_products(const lk_matrix *matrices, int groups, const uint8_t *encoded, int rows,
                      float *out) {
    lk_format format = matrices->coding.format;
    size_t count = (size_t)groups * rows;
    if (!are_rows_valid(format, encoded, count, matrices->cols)) return LK_BAD_ROW;
    input_rows x = {encoded, encoded_row_bytes(format, matrices->cols), 1};
    lk_status status = multiply_groups(matrices, groups, x, rows, out);
    int finite = 1;
    for (size_t i = 0; !status && i < count * matrices->rows; i++) finite &= fabsf(out[i]) < INFINITY;
    return finite ? status : LK_BAD_PRODUCT;
}

/* For rows that a GPU multiplies. */
lk_status lk_check_rows(lk_format format, const uint8_t *encoded, size_t rows, int width) {
    return are_rows_valid(format, encoded, rows, width) ? LK_OK : LK_BAD_ROW;
}
