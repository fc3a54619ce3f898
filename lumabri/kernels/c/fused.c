/* A plain decoder layer in one call, or in two if its experts are not all here.
 *
 * There is no new arithmetic here. A layer's weights flush every cache, so the Python between two
 * kernels runs from main memory, and in a small model a dozen calls cost a fifth of the time.
 */
#include "kernels.h"
#include "pool.h"
#include "product.h"
#include "scratch.h"

typedef struct {
    const lk_plain_layer *layer;
    lk_workspace *work;
    const float *cos_sin;
    int width;
    float *narrow, *wide; /* the steps write these two in turn */
    int64_t *sums;        /* in their place, once they are done with */
} layer_job;

/* The steps between products treat each row alone, so threads share the rows of a prompt. */

static void before_qkv(void *argument, int first, int count) {
    const layer_job *job = argument;
    size_t at = (size_t)first * job->width;
    lk_rms_norm(job->work->hidden + at, count, job->width, job->layer->attention_norm, job->layer->eps, job->narrow + at);
}

static void normalise_runs(const lk_norm *norm, float *x, int width) {
    if (norm->weight) lk_rms_norm(x, width / norm->width, norm->width, norm->weight, norm->eps, x);
}

static void after_qkv(void *argument, int first, int count) {
    const layer_job *job = argument;
    const lk_plain_layer *layer = job->layer;
    int stride = layer->qkv->rows, queries = layer->output->cols, keys = (stride - queries) / 2;
    int head_dim = queries / layer->attention.heads;
    for (size_t row = first; row < (size_t)first + count; row++) {
        float *qkv = job->wide + row * stride;
        normalise_runs(&layer->query_norm, qkv, queries);
        normalise_runs(&layer->key_norm, qkv + queries, keys);
        lk_rotate(qkv, 1, stride, (queries + keys) / head_dim, head_dim, job->cos_sin + row * 2 * layer->pairs,
                  layer->pairs, layer->adjacent);
    }
}

static lk_status attend(const layer_job *job, const lk_segment *segments, int count) {
    const lk_plain_layer *layer = job->layer;
    float *qkv = job->wide, *mixed = job->narrow;
    for (const lk_segment *s = segments; s < segments + count; s++) {
        lk_status status = lk_attend(&layer->attention, s->cache, qkv, s->first, s->rows, mixed);
        if (status) return status;
        qkv += (size_t)s->rows * layer->qkv->rows, mixed += (size_t)s->rows * layer->output->cols;
    }
    return LK_OK;
}

static void after_output(void *argument, int first, int count) {
    const layer_job *job = argument;
    const lk_plain_layer *layer = job->layer;
    size_t at = (size_t)first * job->width;
    float *hidden = job->work->hidden + at, *normed = job->narrow + at;
    lk_add_scaled(hidden, job->wide + at, layer->gain, (size_t)count * job->width, hidden);
    lk_rms_norm(hidden, count, job->width, layer->mlp_norm, layer->eps, normed);
    lk_encode_rows(normed, count, job->width, job->work->encoded + first * encoded_row_bytes(LK_Q8, job->width));
}

static lk_status until_experts(layer_job *job, const lk_segment *segments, int count) {
    const lk_plain_layer *layer = job->layer;
    int rows = job->work->rows;
    lk_status status;
    parallel_rows(before_qkv, job, rows);
    if ((status = lk_matmul(layer->qkv, job->narrow, rows, job->wide))) return status;
    parallel_rows(after_qkv, job, rows);
    if ((status = attend(job, segments, count))) return status;
    if ((status = lk_matmul(layer->output, job->narrow, rows, job->wide))) return status;
    parallel_rows(after_output, job, rows);
    if ((status = lk_matmul(layer->router, job->narrow, rows, job->wide))) return status;
    return lk_route(layer->routing, job->wide, rows, job->work->experts, job->work->gates);
}

static int all_here(const lk_plain_layer *layer, const lk_workspace *work) {
    if (!layer->weights) return 0;
    for (int i = 0; i < work->rows * layer->routing->top_k; i++) {
        unsigned expert = (unsigned)work->experts[i];
        if (expert >= (unsigned)layer->routing->experts || !layer->weights[expert]) return 0;
    }
    return 1;
}

void lk_after_experts(float *hidden, const int64_t *sums, float gain, size_t count) {
    standard_floats();
    for (size_t i = 0; i < count; i++) hidden[i] += (float)sums[i] * 0x1p-24f * gain;
}

static void before_experts(void *argument, int first, int count) {
    const layer_job *job = argument;
    memset(job->sums + (size_t)first * job->width, 0, sizeof *job->sums * count * job->width);
}

static void after_experts(void *argument, int first, int count) {
    const layer_job *job = argument;
    size_t at = (size_t)first * job->width;
    lk_after_experts(job->work->hidden + at, job->sums + at, job->layer->gain, (size_t)count * job->width);
}

static lk_status run_experts(layer_job *job) {
    const lk_plain_layer *layer = job->layer;
    const lk_workspace *work = job->work;
    parallel_rows(before_experts, job, work->rows);
    lk_status status = lk_experts(layer->shape, layer->weights, layer->routing->experts, work->encoded,
                                  work->rows, work->experts, work->gates, layer->routing->top_k, job->sums);
    parallel_rows(after_experts, job, work->rows);
    return status;
}

lk_status lk_run_layer(const lk_plain_layer *layer, const lk_segment *segments, int count,
                       const float *cos_sin, lk_workspace *work) {
    int width = layer->qkv->cols;
    size_t narrow = (size_t)work->rows * max_int(width, layer->output->cols);
    size_t wide = (size_t)work->rows * max_int(width, max_int(layer->qkv->rows, layer->router->rows));
    static spare kept;
    float *buffer = borrow(&kept, (narrow + wide) * sizeof *buffer);
    if (!buffer) return LK_NO_MEMORY;

    layer_job job = {layer, work, cos_sin, width, buffer, buffer + narrow, (int64_t *)buffer};
    lk_status status = until_experts(&job, segments, count);
    if (!status && !(work->pending = !all_here(layer, work))) status = run_experts(&job);
    give_back(&kept, buffer);
    return status;
}
