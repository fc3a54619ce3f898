/* A plain decoder layer in one call, or in two if its experts are not all here.
 *
 * There is no new arithmetic here. A layer's weights flush every cache, so the Python between two
 * kernels runs from main memory, and in a small model a dozen calls cost a fifth of the time.
 */
#include <stdlib.h>

#include "kernels.h"
#include "pool.h"
#include "scalar.h"

static lk_status attend(const lk_plain_layer *layer, const lk_segment *segments, int count,
                        const float *cos_sin, float *qkv, int rows, float *mixed) {
    const lk_cache *cache = segments->cache;
    lk_rotate(qkv, rows, layer->qkv->rows, layer->attention.heads + cache->heads, cache->key_dim,
              cos_sin, layer->pairs, layer->adjacent);
    for (const lk_segment *s = segments; s < segments + count; s++) {
        lk_status status = lk_attend(&layer->attention, s->cache, qkv, s->first, s->rows, mixed);
        if (status) return status;
        qkv += (size_t)s->rows * layer->qkv->rows, mixed += (size_t)s->rows * layer->output->cols;
    }
    return LK_OK;
}

static lk_status until_experts(const lk_plain_layer *layer, const lk_segment *segments, int count,
                               const float *cos_sin, lk_workspace *work) {
    int rows = work->rows, width = layer->qkv->cols;
    size_t narrow = (size_t)rows * max_int(width, layer->output->cols);
    size_t wide = (size_t)rows * max_int(width, max_int(layer->qkv->rows, layer->router->rows));
    float *a = malloc((narrow + wide) * sizeof *a);
    if (!a) return LK_NO_MEMORY;
    float *b = a + narrow; /* the steps write these two in turn */

    lk_rms_norm(work->hidden, rows, width, layer->attention_norm, layer->eps, a);
    lk_status status = lk_matmul(layer->qkv, a, rows, b);
    if (!status) status = attend(layer, segments, count, cos_sin, b, rows, a);
    if (!status) status = lk_matmul(layer->output, a, rows, b);
    if (!status) {
        lk_add_scaled(work->hidden, b, layer->gain, (size_t)rows * width, work->hidden);
        lk_rms_norm(work->hidden, rows, width, layer->mlp_norm, layer->eps, a);
        lk_encode_rows(a, rows, width, work->encoded);
        status = lk_matmul(layer->router, a, rows, b);
    }
    if (!status) status = lk_route(layer->routing, b, rows, work->experts, work->gates);
    free(a);
    return status;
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

lk_status lk_run_layer(const lk_plain_layer *layer, const lk_segment *segments, int count,
                       const float *cos_sin, lk_workspace *work) {
    lk_status status = until_experts(layer, segments, count, cos_sin, work);
    if (status || (work->pending = !all_here(layer, work))) return status;

    size_t outputs = (size_t)work->rows * layer->shape->width;
    int64_t *sums = calloc(outputs, sizeof *sums);
    if (!sums) return LK_NO_MEMORY;
    status = lk_experts(layer->shape, layer->weights, layer->routing->experts, work->encoded,
                        work->rows, work->experts, work->gates, layer->routing->top_k, sums);
    lk_after_experts(work->hidden, sums, layer->gain, outputs);
    free(sums);
    return status;
}
