/* Attention in which every head reads the same entry, as key and as value; and the indexer, which
 * chooses the entries worth reading.
 *
 * Heads are the lanes, so an entry is stored once, as a plain row, and any subset of entries costs
 * what a run of as many does. A score is one chain over dimensions. An output, and the softmax's
 * total, are chains over the entries seen, in order. Each query is computed alone.
 */
#include "kernels.h"
#include "lanes.h"
#include "pool.h"
#include "scratch.h"
#include "sums.h"

/* The register block is this many outputs of this many vectors of heads. Entries reach it as
 * floats, in square tiles that stay in the first-level cache. */
enum { OUTPUTS = WIDE_REGISTERS ? 6 : 3, VECTORS = WIDE_REGISTERS ? 4 : 2, TILE = 48 };

typedef struct {
    const lk_latents *latents;
    const lk_latent_attention *attention;
    int heads, lanes;     /* the second is the first, rounded up to whole vectors */
    const float *query;   /* [heads][dim] */
    const float *weights; /* [heads], the indexer's */
    float *out;           /* [heads][value_dim], or the indexer's [count] */
    const uint8_t **seen; /* [count] entries */
    int count;
    float *turned; /* the query as [dim][lanes] */
    float *scores; /* [count, rounded up to TILE][lanes] */
    float *totals; /* [lanes] */
    float *sums;   /* [thread][TILE][lanes] */
} latent_job;

INLINE size_t entry_bytes(const lk_latents *latents) {
    return (size_t)ceil_div(latents->dim, LANES) * LANES * (latents->half ? 2 : 4);
}

/* The tile of the entries seen from `entry` on, and their dimensions from `dim` on. */
static void widen(const latent_job *job, int entry, int dim, float tile[TILE][TILE]) {
    int half = job->latents->half, size = half ? 2 : 4;
    for (int e = 0; e < TILE; e++, entry++) {
        for (int d = 0; d < TILE; d += LANES) {
            floats x = splat(0);
            if (entry < job->count && dim + d < job->latents->dim) {
                const uint8_t *at = job->seen[entry] + (dim + d) * size;
                x = half ? load_halves((const uint16_t *)at) : load((const float *)at);
                /* The next tile is to the right for scores, and below for outputs. */
                __builtin_prefetch(at + TILE * size, 0, 2);
                if (entry + TILE < job->count)
                    __builtin_prefetch(job->seen[entry + TILE] + (dim + d) * size, 0, 2);
            }
            store(&tile[e][d], x);
        }
    }
}

#define EACH_OUTPUT UNROLLED for (int o = 0; o < OUTPUTS; o++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

INLINE void register_block(int vectors, int transposed, const float *tile, const float *by,
                           int steps, int lanes, float *out) {
    floats sums[OUTPUTS][VECTORS];
    EACH_OUTPUT EACH_VECTOR sums[o][v] = load(out + o * lanes + v * LANES);
    for (int step = 0; step < steps; step++, by += lanes) {
        floats heads[VECTORS];
        EACH_VECTOR heads[v] = load(by + v * LANES);
        EACH_OUTPUT {
            floats x = splat(transposed ? tile[step * TILE + o] : tile[o * TILE + step]);
            EACH_VECTOR sums[o][v] = multiply_add(x, heads[v], sums[o][v]);
        }
    }
    EACH_OUTPUT EACH_VECTOR store(out + o * lanes + v * LANES, sums[o][v]);
}

/* out[outputs][lanes] += the tile, or its transpose, times by[steps][lanes]. */
INLINE void accumulate(int transposed, const float *tile, const float *by, int outputs, int steps,
                       int lanes, float *out) {
    for (int lane = 0, vectors; lane < lanes; lane += vectors * LANES) {
        int left = (lanes - lane) / LANES;
        vectors = left >= VECTORS ? VECTORS : min_int(left, 2);
        for (int o = 0; o < outputs; o += OUTPUTS) {
#define BLOCK_OF(n) \
    register_block(n, transposed, tile + (transposed ? o : o * TILE), by + lane, steps, lanes, \
                   out + o * lanes + lane)
            if (vectors == VECTORS) BLOCK_OF(VECTORS);
            else if (vectors == 2) BLOCK_OF(2);
            else BLOCK_OF(1);
        }
    }
}

static void turn_heads(void *argument, int vector, int thread) {
    (void)thread;
    const latent_job *job = argument;
    int dim = job->latents->dim;
    for (int d = 0; d < dim; d++)
        for (int head = vector * LANES; head < (vector + 1) * LANES; head++)
            job->turned[d * job->lanes + head] = head < job->heads ? job->query[head * dim + d] : 0;
}

static void score(const latent_job *job, int entry, float *scores) {
    _Alignas(64) float tile[TILE][TILE];
    memset(scores, 0, sizeof(float) * TILE * job->lanes);
    for (int dim = 0; dim < job->latents->dim; dim += TILE) {
        widen(job, entry, dim, tile);
        accumulate(0, *tile, job->turned + dim * job->lanes, min_int(TILE, job->count - entry),
                   min_int(TILE, job->latents->dim - dim), job->lanes, scores);
    }
}

static spare kept_work, kept_merits;

/* Makes room for a query that sees up to `most` entries, and keeps `scored` entries' scores. */
static int prepare(latent_job *job, int most, int scored, int threads) {
    job->lanes = ceil_div(job->heads, LANES) * LANES;
    size_t rows = job->latents->dim + 1 + (size_t)(threads + ceil_div(scored, TILE)) * TILE;
    job->turned = borrow(&kept_work, sizeof(float) * rows * job->lanes + 64 * (size_t)ceil_div(most, 8));
    if (!job->turned) return 0;
    job->totals = job->turned + job->latents->dim * job->lanes;
    job->sums = job->totals + job->lanes;
    job->scores = job->sums + threads * TILE * job->lanes;
    job->seen = (const uint8_t **)(job->turned + rows * job->lanes);
    return 1;
}

INLINE void see(latent_job *job, const void *entries, int index) {
    job->seen[job->count++] = (const uint8_t *)entries + index * entry_bytes(job->latents);
}

INLINE void see_cached(latent_job *job, int entry) {
    see(job, job->latents->pages[entry / LK_PAGE], entry % LK_PAGE);
}

/* Attention */

static void score_tile(void *argument, int task, int thread) {
    (void)thread;
    const latent_job *job = argument;
    score(job, task * TILE, job->scores + (size_t)task * TILE * job->lanes);
}

/* Turns a vector of heads' scores into unnormalised weights. */
static void weigh_heads(void *argument, int vector, int thread) {
    (void)thread;
    const latent_job *job = argument;
    const float *given = job->attention->sinks;
    float scale = job->attention->scale, sinks[LANES], peaks[LANES], totals[LANES];
    for (int i = 0, head = vector * LANES; i < LANES; i++, head++)
        peaks[i] = sinks[i] = given && head < job->heads ? given[head] : -INFINITY;
#define EACH_SCORE                                                                       \
    for (float *x = job->scores + vector * LANES, *end = x + (size_t)job->count * job->lanes; \
         x < end; x += job->lanes)                                                       \
        _Pragma("omp simd") for (int i = 0; i < LANES; i++)
    EACH_SCORE peaks[i] = at_least(peaks[i], x[i] *= scale);
    for (int i = 0; i < LANES; i++) totals[i] = exp_f32(sinks[i] - peaks[i]);
    EACH_SCORE totals[i] += x[i] = exp_f32(x[i] - peaks[i]);
    memcpy(job->totals + vector * LANES, totals, sizeof totals);
}

static void mix_tile(void *argument, int task, int thread) {
    const latent_job *job = argument;
    int value_dim = job->attention->value_dim, dim = task * TILE, dims = min_int(TILE, value_dim - dim);
    _Alignas(64) float tile[TILE][TILE];
    float *sums = memset(job->sums + thread * TILE * job->lanes, 0, sizeof(float) * TILE * job->lanes);
    for (int entry = 0; entry < job->count; entry += TILE) {
        widen(job, entry, dim, tile);
        accumulate(1, *tile, job->scores + (size_t)entry * job->lanes, dims,
                   min_int(TILE, job->count - entry), job->lanes, sums);
    }
    for (int head = 0; head < job->heads; head++)
        for (int d = 0; d < dims; d++)
            job->out[head * value_dim + dim + d] = sums[d * job->lanes + head] / job->totals[head];
}

/* `queries` is [rows][heads][dim], at positions from `first` on, and `out` is
 * [rows][heads][value_dim]. A chosen entry that is negative, or not yet complete, is passed over. */
lk_status lk_attend_latents(const lk_latent_attention *attention, const lk_latents *latents,
                            const float *queries, int first, int rows, float *out) {
    standard_floats();
    latent_job job = {.latents = latents, .attention = attention, .heads = attention->heads};
    int threads = pool_threads(), window = attention->window, budget = attention->budget;
    int most = window + (attention->chosen ? budget : (first + rows) / latents->pool);
    if (!prepare(&job, most, most, threads)) return LK_NO_MEMORY;

    for (int row = 0; row < rows; row++) {
        int length = first + row + 1, complete = length / latents->pool;
        job.count = 0;
        for (int i = 0; i < (attention->chosen ? budget : complete); i++) {
            int entry = attention->chosen ? attention->chosen[(size_t)row * budget + i] : i;
            if (entry >= 0 && entry < complete) see_cached(&job, entry);
        }
        for (int i = max_int(0, window - length); i < window; i++) see(&job, attention->recent, row + i);

        job.query = queries + (size_t)row * job.heads * latents->dim;
        job.out = out + (size_t)row * job.heads * attention->value_dim;
        parallel(turn_heads, &job, job.lanes / LANES, threads);
        parallel(score_tile, &job, ceil_div(job.count, TILE), threads);
        parallel(weigh_heads, &job, job.lanes / LANES, threads);
        parallel(mix_tile, &job, ceil_div(attention->value_dim, TILE), threads);
    }
    give_back(&kept_work, job.turned);
    return LK_OK;
}

/* The indexer */

/* An entry's merit is the weighted sum of its positive scores. */
static void judge_tile(void *argument, int task, int thread) {
    const latent_job *job = argument;
    float *scores = job->sums + thread * TILE * job->lanes;
    score(job, task * TILE, scores);
    for (int i = 0; i < TILE * job->lanes; i++) scores[i] = at_least(scores[i], 0);
    for (int e = 0; e < min_int(TILE, job->count - task * TILE); e++)
        job->out[task * TILE + e] = dot_of(scores + e * job->lanes, job->weights, job->heads);
}

/* An integer that orders as the float does. A NaN's sign varies by machine, so each comes last. */
INLINE uint32_t rank_of(float x) {
    uint32_t bits = bits_of(x + 0.0f);
    return x != x ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The places of the k largest, in rising order; ties go to the lowest. The rank of the k-th is
 * found a byte at a time, so the time is linear whatever the values. */
static void keep_best(const float *x, int count, int k, int32_t *chosen) {
    uint32_t least = 0, known = 0;
    for (int shift = 24; shift >= 0; known |= 255u << shift, shift -= 8) {
        int tally[256] = {0}, byte = 255;
        for (int i = 0; i < count; i++)
            tally[rank_of(x[i]) >> shift & 255] += (rank_of(x[i]) & known) == least;
        while (tally[byte] < k) k -= tally[byte--];
        least |= (uint32_t)byte << shift;
    }
    for (int i = 0; i < count; i++)
        if (rank_of(x[i]) > least || (rank_of(x[i]) == least && k-- > 0)) *chosen++ = i;
}

/* Each row's `budget` best entries, in rising order, and then -1 if there are too few. */
lk_status lk_choose_latents(const lk_latents *latents, const float *queries, const float *weights,
                            int heads, int first, int rows, int budget, int32_t *chosen) {
    standard_floats();
    int threads = pool_threads(), most = (first + rows) / latents->pool;
    latent_job job = {.latents = latents, .heads = heads, .out = borrow(&kept_merits, sizeof(float) * most)};
    if (!job.out) return LK_NO_MEMORY;
    if (!prepare(&job, most, 0, threads)) return give_back(&kept_merits, job.out), LK_NO_MEMORY;

    for (int row = 0; row < rows; row++, chosen += budget) {
        while (job.count < (first + row + 1) / latents->pool) see_cached(&job, job.count);
        if (job.count <= budget) {
            for (int i = 0; i < budget; i++) chosen[i] = i < job.count ? i : -1;
            continue;
        }
        job.query = queries + (size_t)row * heads * latents->dim;
        job.weights = weights + (size_t)row * heads;
        parallel(turn_heads, &job, job.lanes / LANES, threads);
        parallel(judge_tile, &job, ceil_div(job.count, TILE), threads);
        keep_best(job.out, job.count, budget, chosen);
    }
    give_back(&kept_work, job.turned), give_back(&kept_merits, job.out);
    return LK_OK;
}
