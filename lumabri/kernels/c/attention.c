/* Causal attention, with several query heads to each head of the cache.
 *
 * A score is one chain over a key's dimensions, with positions as lanes. An output is one chain
 * over positions, with dimensions as lanes. The softmax sums by absolute position. So a query's
 * result is the same whichever queries share its pass, and a hidden position adds an exact zero.
 *
 * A task takes many queries through the cache a page at a time, so memory is read once for them all.
 */
#include "kernels.h"
#include "lanes.h"
#include "pool.h"
#include "scratch.h"
#include "sums.h"

/* A task has up to TASK_QUERIES. Up to QUERIES of them, a register block, share each load. */
enum { TASK_QUERIES = 24, QUERIES = 6, MOST_VECTORS = 4 };

INLINE int vectors_for(int queries) { return WIDE_REGISTERS || queries == 1 ? 4 : queries == 2 ? 2 : 1; }

typedef struct {
    const lk_attention *attention;
    const lk_cache *cache;
    const float *qkv;
    float *out;
    int first, rows;
    int stride, group, value_stride; /* floats in a row of qkv; queries per head; padded values */
    int tasks, task_queries;         /* per head of the cache; and the most in one */
    int span;                        /* room for one query's scores */
    float *work;                     /* for each thread: [task_queries][span], [task_queries][value_stride] */
} attention_job;

INLINE void store_cached(int half, void *to, int step, const float *x, int count) {
    if (half) for (int i = 0; i < count; i++) ((uint16_t *)to)[i * step] = to_half(x[i]);
    else for (int i = 0; i < count; i++) ((float *)to)[i * step] = x[i];
}

INLINE unsigned slot_of(const lk_cache *cache, int position) {
    return position < cache->capacity ? position : position % cache->capacity;
}

INLINE int element_bytes(int half) { return half ? 2 : 4; }

INLINE void *element_of(const lk_cache *cache, unsigned slot, size_t index) {
    return (uint8_t *)cache->pages[slot / LK_PAGE] + index * element_bytes(cache->half);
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

/* Positions lie together up to the end of a page, or to where a window wraps round its cache. */
INLINE int end_of_run(const lk_cache *cache, int position, int end) {
    int slot = (int)slot_of(cache, position);
    return min_int(end, position + min_int(LK_PAGE - slot % LK_PAGE, cache->capacity - slot));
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

/* Scoring keys and mixing values are the same product, with a run of the cache as its matrix:
 *
 *     sums[q][v] = (sums[q][v] + the chain over i of factors[q][i] * cached[i][v]) * scale
 *
 * where v counts vectors of 16 lanes. Strides count elements. */
typedef struct {
    const uint8_t *cached, *next; /* `next` is brought near meanwhile, since no processor can guess it */
    int length, vectors;
    int stride, vector_stride;
    float *sums;
    int sums_stride, from_zero;
    float scale;
} product;

#define EACH_QUERY UNROLLED for (int q = 0; q < queries; q++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

/* Each load moves `next` on by `next_step` bytes. */
INLINE void register_block(product *p, int half, int queries, int vectors, const float *const factors[],
                           float *out, int first_vector, int next_step) {
    size_t stride = (size_t)p->stride * element_bytes(half), vector_stride = (size_t)p->vector_stride * element_bytes(half);
    const uint8_t *cached = p->cached + first_vector * vector_stride, *next = p->next;
    floats sums[QUERIES][MOST_VECTORS];
    out += first_vector * LANES;
    EACH_QUERY EACH_VECTOR sums[q][v] = p->from_zero ? splat(0) : load(out + (size_t)q * p->sums_stride + v * LANES);
    for (int i = 0; i < p->length; i++, cached += stride, next += vectors * next_step) {
        EACH_VECTOR {
            const void *at = cached + v * vector_stride;
            if (v % 2 == 0 || !half) __builtin_prefetch(next + v * next_step, 0, 2);
            floats loaded = half ? load_halves(at) : load(at);
            EACH_QUERY sums[q][v] = multiply_add(splat(factors[q][i]), loaded, sums[q][v]);
        }
    }
    EACH_QUERY EACH_VECTOR store(out + (size_t)q * p->sums_stride + v * LANES, multiply(sums[q][v], splat(p->scale)));
    p->next = next;
}

INLINE void multiply_block(product *p, int half, int queries, const float *const factors[], float *out, int blocks) {
    int v = 0, most = vectors_for(queries), next_step = ceil_div(LANES * element_bytes(half), blocks);
    for (; most > 1 && v + most <= p->vectors; v += most) register_block(p, half, queries, most, factors, out, v, next_step);
    for (; v < p->vectors; v++) register_block(p, half, queries, 1, factors, out, v, next_step);
}

static void multiply_run(product p, int half, const float *const factors[], int count) {
    int blocks = ceil_div(count, QUERIES);
    for (int b = 0, first = 0, size; b < blocks; b++, first += size) {
        size = (count - first) / (blocks - b);
        float *out = p.sums + (size_t)first * p.sums_stride;
#define BLOCK_OF(n)                                                             \
    if (size == n) {                                                            \
        if (half) multiply_block(&p, 1, n, factors + first, out, blocks);       \
        else multiply_block(&p, 0, n, factors + first, out, blocks);            \
    }
#ifdef COMPACT
        BLOCK_OF(min_int(size, QUERIES))
#else
        BLOCK_OF(1) BLOCK_OF(2) BLOCK_OF(3) BLOCK_OF(4) BLOCK_OF(5) BLOCK_OF(6)
#endif
    }
}

/* The scores of positions [base, end), which are whole tiles. */
static void score_keys(const attention_job *job, int head, const float *const queries[], int count,
                       int base, int end, float *scores) {
    const lk_cache *cache = job->cache;
    product p = {.length = cache->key_dim, .stride = LANES, .vector_stride = LANES * cache->key_dim,
                 .sums_stride = job->span, .from_zero = 1, .scale = job->attention->scale};
    for (int at = base, stop; at < end; at = stop) {
        stop = end_of_run(cache, at, end);
        p.cached = key_of(cache, head, at);
        p.next = stop < end ? key_of(cache, head, stop) : value_of(job, head, base);
        p.vectors = (stop - at) / LANES, p.sums = scores + (at - base);
        multiply_run(p, cache->half, queries, count);
    }
}

/* The values of positions [low, high), times each query's weights. */
static void mix_values(const attention_job *job, int head, const float *weights, int count, int low,
                       int high, float *mixed) {
    product p = {.vectors = job->value_stride / LANES, .stride = job->value_stride, .vector_stride = LANES,
                 .sums = mixed, .sums_stride = job->value_stride, .scale = 1};
    for (int at = low, stop; at < high; at = stop) {
        stop = end_of_run(job->cache, at, high);
        p.cached = value_of(job, head, at);
        p.next = stop < high ? value_of(job, head, stop) : p.cached;
        p.length = stop - at, p.from_zero = at == low;
        const float *factors[TASK_QUERIES];
        for (int q = 0; q < count; q++) factors[q] = weights + (size_t)q * job->span + (at - low);
        multiply_run(p, job->cache->half, factors, count);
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
static void attend_some(void *argument, int task, int thread) {
    const attention_job *job = argument;
    const lk_cache *cache = job->cache;
    int head = task / job->tasks, number = task % job->tasks * job->task_queries;
    int count = min_int(job->task_queries, job->rows * job->group - number);
    float *scores = job->work + (size_t)thread * job->task_queries * (job->span + job->value_stride);
    float *mixed = scores + (size_t)job->task_queries * job->span, totals[TASK_QUERIES];

    const float *queries[TASK_QUERIES];
    int rows[TASK_QUERIES], heads[TASK_QUERIES];
    for (int q = 0; q < count; q++) {
        rows[q] = (number + q) / job->group, heads[q] = head * job->group + (number + q) % job->group;
        queries[q] = job->qkv + (size_t)rows[q] * job->stride + heads[q] * cache->key_dim;
    }
    int low = oldest_visible(job, job->first + number / job->group);
    int high = job->first + (number + count - 1) / job->group + 1;
    int base = low - low % LANES, end = ceil_div(high, LANES) * LANES;

    score_keys(job, head, queries, count, base, end, scores);
    for (int q = 0; q < count; q++) totals[q] = weigh(job, rows[q], heads[q], base, end, scores + (size_t)q * job->span);
    mix_values(job, head, scores + (low - base), count, low, high, mixed);
    for (int q = 0; q < count; q++, mixed += job->value_stride) {
        float *out = job->out + ((size_t)rows[q] * job->attention->heads + heads[q]) * cache->value_dim;
        /* Adding zero turns -0 into 0, as a neighbour's hidden positions would have. */
        for (int i = 0; i < cache->value_dim; i++) out[i] = (mixed[i] + 0.0f) / totals[q];
    }
}

/* A row of `qkv` holds its queries, keys and values, head after head. The rows take positions from
 * `first` on, and join the cache before any attends. `out` is [rows][heads][value_dim]. */
enum { SCORE_BYTES = 64 << 20 };

lk_status lk_attend(const lk_attention *attention, const lk_cache *cache, const float *qkv,
                    int first, int rows, float *out) {
    standard_floats();
    attention_job job = {.attention = attention, .cache = cache, .qkv = qkv, .out = out,
                         .first = first, .rows = rows, .group = attention->heads / cache->heads};
    job.stride = attention->heads * cache->key_dim + cache->heads * (cache->key_dim + cache->value_dim);
    job.value_stride = ceil_div(cache->value_dim, LANES) * LANES;
    /* An odd number of cache lines, so that the queries' scores fall in different cache sets. */
    job.span = ((ceil_div(first + rows - oldest_visible(&job, first), LANES) + 1) | 1) * LANES;

    /* Tasks are as large as leaves two for each thread. */
    int threads = pool_threads(), queries = rows * job.group;
    job.task_queries = min_int(TASK_QUERIES, max_int(2, ceil_div(queries, ceil_div(2 * threads, cache->heads))));
    /* A long context on many threads gets smaller ones, since each query keeps all its scores. */
    size_t query_bytes = sizeof(float) * threads * (job.span + job.value_stride);
    job.task_queries = min_int(job.task_queries, max_int(4, (int)(SCORE_BYTES / query_bytes)));
    job.tasks = ceil_div(queries, job.task_queries);

    static spare kept;
    job.work = borrow(&kept, job.task_queries * query_bytes);
    if (!job.work) return LK_NO_MEMORY;
    parallel(remember, &job, cache->heads, threads);
    parallel(attend_some, &job, cache->heads * job.tasks, threads);
    give_back(&kept, job.work);
    return LK_OK;
}
