/* Causal attention, with several query heads to each head of the cache.
 *
 * A score is one chain over a key's dimensions, with positions as lanes. An output is one chain
 * over positions, with dimensions as lanes. The softmax sums by absolute position. So a query's
 * result is the same whichever queries share its pass, and a hidden position adds an exact zero.
 */
#include <stdlib.h>

#include "kernels.h"
#include "lanes.h"
#include "pool.h"
#include "sums.h"

/* The register block: this many queries share each load of this many vectors. */
enum { QUERIES = WIDE_REGISTERS ? 6 : 3, VECTORS = WIDE_REGISTERS ? 4 : 2 };

typedef struct {
    const lk_attention *attention;
    const lk_cache *cache;
    const float *qkv;
    float *out;
    int first, rows;
    int stride, group, value_stride; /* floats in a row of qkv; queries per head; padded values */
    int blocks;                      /* of queries, per head of the cache */
    int span;                        /* room for one query's scores */
    float *scores;                   /* [thread][QUERIES][span] */
} attention_job;

/* The processor cannot guess where the next page is, so each load asks for what is `ahead` bytes on. */
INLINE floats load_cached(int half, const void *from, size_t index, uintptr_t ahead) {
    if (!half) return load((const float *)from + index);
    __builtin_prefetch((const void *)((uintptr_t)((const uint16_t *)from + index) + ahead), 0, 2);
    return load_halves((const uint16_t *)from + index);
}

INLINE void store_cached(int half, void *to, int step, const float *x, int count) {
    if (half) for (int i = 0; i < count; i++) ((uint16_t *)to)[i * step] = to_half(x[i]);
    else for (int i = 0; i < count; i++) ((float *)to)[i * step] = x[i];
}

INLINE unsigned slot_of(const lk_cache *cache, int position) {
    return position < cache->capacity ? position : position % cache->capacity;
}

INLINE void *element_of(const lk_cache *cache, unsigned slot, size_t index) {
    return (uint8_t *)cache->pages[slot / LK_PAGE] + index * (cache->half ? 2 : 4);
}

/* The first dimension of a position's key. The others follow at steps of LANES. */
INLINE void *key_of(const lk_cache *cache, int head, int position) {
    unsigned slot = slot_of(cache, position), lane = slot % LANES;
    size_t tile = (size_t)head * LK_PAGE + slot % LK_PAGE - lane;
    return element_of(cache, slot, tile * cache->key_dim + lane);
}

INLINE void *value_of(const attention_job *job, int head, int position) {
    const lk_cache *cache = job->cache;
    unsigned slot = slot_of(cache, position);
    size_t keys = (size_t)cache->heads * LK_PAGE * cache->key_dim;
    return element_of(cache, slot, keys + ((size_t)head * LK_PAGE + slot % LK_PAGE) * job->value_stride);
}

/* The position a page further on, or the same one if the cache does not reach that far. */
INLINE int next_page(const attention_job *job, int position) {
    return position + LK_PAGE < job->first + job->rows ? position + LK_PAGE : position;
}

static void remember(void *argument, int head, int thread) {
    (void)thread;
    const attention_job *job = argument;
    const lk_cache *cache = job->cache;
    int heads = job->attention->heads, dim = cache->key_dim;
    for (int row = 0; row < job->rows; row++) {
        const float *keys = job->qkv + (size_t)row * job->stride + heads * dim;
        const float *values = keys + cache->heads * dim;
        store_cached(cache->half, key_of(cache, head, job->first + row), LANES, keys + head * dim, dim);
        store_cached(cache->half, value_of(job, head, job->first + row), 1,
                     values + head * cache->value_dim, cache->value_dim);
    }
}

#define EACH_QUERY UNROLLED for (int q = 0; q < queries; q++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

/* Scores of `vectors` tiles of positions, from `position` on. */
INLINE void score_tiles(const attention_job *job, int half, int queries, int vectors, int head,
                        const float *const query[], int position, float *scores) {
    const lk_cache *cache = job->cache;
    const void *tiles[VECTORS];
    floats sums[QUERIES][VECTORS];
    EACH_VECTOR tiles[v] = key_of(cache, head, position + v * LANES);
    uintptr_t ahead = (uintptr_t)key_of(cache, head, next_page(job, position)) - (uintptr_t)tiles[0];
    EACH_QUERY EACH_VECTOR sums[q][v] = splat(0);
    for (int d = 0; d < cache->key_dim; d++) {
        floats keys[VECTORS];
        EACH_VECTOR keys[v] = load_cached(half, tiles[v], (size_t)d * LANES, ahead);
        EACH_QUERY EACH_VECTOR sums[q][v] = multiply_add(splat(query[q][d]), keys[v], sums[q][v]);
    }
    floats scale = splat(job->attention->scale);
    EACH_QUERY EACH_VECTOR store(scores + q * job->span + v * LANES, multiply(sums[q][v], scale));
}

/* `vectors` lanes' worth of the outputs from dimension `dim` on, over positions [low, high). */
INLINE void mix_values(const attention_job *job, int half, int queries, int vectors, int head,
                       const float *weights, int low, int high, int dim, const float totals[],
                       float *const out[]) {
    const lk_cache *cache = job->cache;
    floats sums[QUERIES][VECTORS];
    EACH_QUERY EACH_VECTOR sums[q][v] = splat(0);
    while (low < high) { /* up to the end of a page, or to where a window wraps round its cache */
        int slot = (int)slot_of(cache, low);
        int count = min_int(high - low, min_int(LK_PAGE - slot % LK_PAGE, cache->capacity - slot));
        const void *run = value_of(job, head, low);
        uintptr_t ahead = (uintptr_t)value_of(job, head, next_page(job, low)) - (uintptr_t)run;
        size_t index = dim;
        for (int i = 0; i < count; i++, index += job->value_stride) {
            floats values[VECTORS];
            EACH_VECTOR values[v] = load_cached(half, run, index + v * LANES, ahead);
            EACH_QUERY EACH_VECTOR
                sums[q][v] = multiply_add(splat(weights[q * job->span + i]), values[v], sums[q][v]);
        }
        low += count, weights += count;
    }
    EACH_QUERY {
        float mixed[VECTORS * LANES];
        EACH_VECTOR store(mixed + v * LANES, sums[q][v]);
        /* Adding zero turns -0 into 0, as a neighbour's hidden positions would have. */
        for (int i = 0; i < min_int(vectors * LANES, cache->value_dim - dim); i++)
            out[q][dim + i] = (mixed[i] + 0.0f) / totals[q];
    }
}

INLINE int oldest_visible(const attention_job *job, int position) {
    return job->attention->window ? max_int(0, position + 1 - job->attention->window) : 0;
}

/* Turns the scores of positions [base, end) into unnormalised weights, and returns their sum. */
static float weigh(const attention_job *job, int row, int head, int base, int end, float *scores) {
    const lk_attention *attention = job->attention;
    int own = job->first + row - base, oldest = oldest_visible(job, job->first + row) - base;
    if (attention->bias) {
        const float *bias = attention->bias + ((size_t)row * attention->heads + head) * attention->bias_span;
        for (int back = 0; back < min_int(attention->bias_span, own + 1); back++)
            scores[own - back] += bias[back];
    }
    for (int i = 0; i < oldest; i++) scores[i] = -INFINITY;
    for (int i = own + 1; i < end - base; i++) scores[i] = -INFINITY;
    float sink = attention->sinks ? attention->sinks[head] : -INFINITY;
    float peak = at_least(max_of(scores, end - base), sink);
    return exponentiate(scores, end - base, peak, scores) + exp_f32(sink - peak);
}

/* Queries of one head of the cache are numbered by row, then by their place in the group. */
INLINE void attend_block(const attention_job *job, int half, int queries, int head, int number,
                         float *scores) {
    const lk_cache *cache = job->cache;
    const float *query[QUERIES];
    float *out[QUERIES], totals[QUERIES];
    int rows[QUERIES], heads[QUERIES];
    EACH_QUERY {
        rows[q] = (number + q) / job->group, heads[q] = head * job->group + (number + q) % job->group;
        query[q] = job->qkv + (size_t)rows[q] * job->stride + heads[q] * cache->key_dim;
        out[q] = job->out + ((size_t)rows[q] * job->attention->heads + heads[q]) * cache->value_dim;
    }
    int low = oldest_visible(job, job->first + rows[0]), high = job->first + rows[queries - 1] + 1;
    int base = low - low % LANES, end = ceil_div(high, LANES) * LANES, at = base;

    for (; at + VECTORS * LANES <= end; at += VECTORS * LANES)
        score_tiles(job, half, queries, VECTORS, head, query, at, scores + (at - base));
    for (; at < end; at += LANES)
        score_tiles(job, half, queries, 1, head, query, at, scores + (at - base));

    EACH_QUERY totals[q] = weigh(job, rows[q], heads[q], base, end, scores + q * job->span);

    const float *weights = scores + (low - base);
    for (at = 0; at + VECTORS * LANES <= job->value_stride; at += VECTORS * LANES)
        mix_values(job, half, queries, VECTORS, head, weights, low, high, at, totals, out);
    for (; at < job->value_stride; at += LANES)
        mix_values(job, half, queries, 1, head, weights, low, high, at, totals, out);
}

static void attend_some(void *argument, int task, int thread) {
    const attention_job *job = argument;
    int head = task / job->blocks, number = task % job->blocks * QUERIES;
    int queries = min_int(QUERIES, job->rows * job->group - number);
    float *scores = job->scores + (size_t)thread * QUERIES * job->span;
#define BLOCK_OF(n)                                                                          \
    if (n <= QUERIES && queries == n) {                                                      \
        if (job->cache->half) attend_block(job, 1, min_int(n, QUERIES), head, number, scores); \
        else attend_block(job, 0, min_int(n, QUERIES), head, number, scores);                \
    }
    BLOCK_OF(1) BLOCK_OF(2) BLOCK_OF(3) BLOCK_OF(4) BLOCK_OF(5) BLOCK_OF(6)
}

/* A row of `qkv` holds its queries, keys and values, head after head. The rows take positions from
 * `first` on, and join the cache before any attends. `out` is [rows][heads][value_dim]. */
lk_status lk_attend(const lk_attention *attention, const lk_cache *cache, const float *qkv,
                    int first, int rows, float *out) {
    standard_floats();
    attention_job job = {.attention = attention, .cache = cache, .qkv = qkv, .out = out,
                         .first = first, .rows = rows, .group = attention->heads / cache->heads};
    job.stride = attention->heads * cache->key_dim + cache->heads * (cache->key_dim + cache->value_dim);
    job.value_stride = ceil_div(cache->value_dim, LANES) * LANES;
    job.blocks = ceil_div(rows * job.group, QUERIES);
    /* An odd number of cache lines, so that the queries' scores fall in different cache sets. */
    job.span = ((ceil_div(first + rows - oldest_visible(&job, first), LANES) + 1) | 1) * LANES;

    int threads = pool_threads();
    job.scores = aligned_alloc(64, sizeof(float) * threads * QUERIES * job.span);
    if (!job.scores) return LK_NO_MEMORY;
    parallel(remember, &job, cache->heads, threads);
    parallel(attend_some, &job, cache->heads * job.blocks, threads);
    free(job.scores);
    return LK_OK;
}
