/* One layer's routed experts: down(activate(gate(x), up(x))) times its gate, summed in fixed point.
 *
 * An expert is one range of bytes: the gate and up matrices in alternating strips, the down matrix,
 * and then, if it is biased, one f32 for each row of those strips in the same order.
 *
 * Routes are grouped by expert, so that weights are read once however many rows chose them.
 */
#include <stdatomic.h>

#include "pool.h"
#include "product.h"
#include "scratch.h"

typedef struct {
    int row;
    float gate;
} route;

/* Up to BATCH consecutive routes to one expert. */
typedef struct {
    const uint8_t *weights;
    int first, count;
} group;

typedef struct {
    const lk_expert_shape *shape;
    int width_blocks, inner_blocks;
    size_t gate_strip, up_strip, down_strip, down_offset, bias_offset; /* in bytes */
    size_t input_bytes, hidden_bytes;                                  /* per row, and per route */
    const uint8_t *encoded;
    uint8_t *inputs, *hidden;
    route *routes;
    group *groups;
    int group_count, slices;
    int64_t *sums;
    atomic_int overflowed;
} experts_job;

INLINE void activate(lk_activation a, const float *gate, const float *up, int count, float *out) {
#define KIND(name, function)                                                         \
    if (a.kind == name)                                                              \
        _Pragma("omp simd") for (int i = 0; i < count; i++)                          \
            out[i] = function(gate[i], up[i], a.gate_limit, a.up_limit);
    KIND(LK_SWIGLU, swiglu) KIND(LK_GPT_OSS, gpt_oss_glu) KIND(LK_SITU, situ)
    KIND(LK_GELU, gelu_glu)
}

/* For dense MLPs, whose rows hold all the gates and then all the ups. */
void lk_activate(const lk_activation *activation, const float *gate_up, int rows, int inner,
                 float *out) {
    standard_floats();
    for (int row = 0; row < rows; row++, gate_up += 2 * inner, out += inner)
        activate(*activation, gate_up, gate_up + inner, inner, out);
}

INLINE void add_bias(const experts_job *job, const group *group, int strip, int strips, float *x) {
    const float *bias = (const float *)(group->weights + job->bias_offset) + strip * BLOCK;
    if (job->shape->biased)
        for (int i = 0; i < strips * BLOCK; i++) x[i] += bias[i];
}

/* First half: one block of one group's hidden rows, from a gate strip and an up strip. */
static void expand(void *argument, int task, int thread) {
    (void)thread;
    const experts_job *job = argument;
    const group *group = job->groups + task / job->inner_blocks;
    lk_format format = job->shape->down.format;
    int block = task % job->inner_blocks;

    const uint8_t *inputs[BATCH];
    for (int i = 0; i < group->count; i++)
        inputs[i] = job->inputs + job->routes[group->first + i].row * job->input_bytes;
    const uint8_t *gate = group->weights + block * (job->gate_strip + job->up_strip);
    const uint8_t *up = gate + job->gate_strip;
    int is_last = group + 1 == job->groups + job->group_count;
    const uint8_t *next = block + 1 < job->inner_blocks || is_last ? up + job->up_strip : group[1].weights;

    float results[BATCH][2 * BLOCK], hidden[BLOCK];
    strip_product(job->shape->gate, gate, up, job->width_blocks, inputs, group->count, *results, 2 * BLOCK);
    strip_product(job->shape->up, up, next, job->width_blocks, inputs, group->count, *results + BLOCK,
                  2 * BLOCK);
    uint8_t *out = job->hidden + group->first * job->hidden_bytes + block * input_block_bytes(format);
    for (int i = 0; i < group->count; i++, out += job->hidden_bytes) {
        add_bias(job, group, 2 * block, 2, results[i]);
        activate(job->shape->activation, results[i], results[i] + BLOCK, BLOCK, hidden);
        prepare_input(format, hidden, BLOCK, out);
    }
}

INLINE int accumulate(const float *y, float gate, int count, int64_t *sums) {
    int fits = 1;
#pragma omp simd reduction(& : fits)
    for (int i = 0; i < count; i++) {
        fits &= fits_fixed(y[i] * gate);
        sums[i] = (int64_t)((uint64_t)sums[i] + (uint64_t)to_fixed(y[i] * gate));
    }
    return fits;
}

/* Second half: one slice of the output columns, from every group. No two tasks share a sum. */
static void contract(void *argument, int slice, int thread) {
    (void)thread;
    experts_job *job = argument;
    int width = job->shape->width, fits = 1;
    int first = job->width_blocks * slice / job->slices;
    int end = job->width_blocks * (slice + 1) / job->slices;
    size_t start = job->down_offset + first * job->down_strip;

    for (const group *group = job->groups; group < job->groups + job->group_count; group++) {
        const uint8_t *inputs[BATCH], *weights = group->weights + start;
        for (int i = 0; i < group->count; i++)
            inputs[i] = job->hidden + (group->first + i) * job->hidden_bytes;
        int is_last = group + 1 == job->groups + job->group_count; /* then the next slice follows */
        const uint8_t *after = is_last ? job->groups->weights + job->down_offset + end * job->down_strip
                                       : group[1].weights + start;
        for (int strip = first; strip < end; strip++, weights += job->down_strip) {
            const uint8_t *next = strip + 1 < end ? weights + job->down_strip : after;
            float results[BATCH][BLOCK];
            strip_product(job->shape->down, weights, next, job->inner_blocks, inputs, group->count,
                          *results, BLOCK);
            for (int i = 0; i < group->count; i++) {
                route route = job->routes[group->first + i];
                int64_t *sums = job->sums + (size_t)route.row * width + strip * BLOCK;
                int outputs = width - strip * BLOCK;
                add_bias(job, group, 2 * job->inner_blocks + strip, 1, results[i]);
                fits &= outputs >= BLOCK ? accumulate(results[i], route.gate, BLOCK, sums)
                                         : accumulate(results[i], route.gate, outputs, sums);
            }
        }
    }
    if (!fits) job->overflowed = 1;
}

/* A call may come from a stranger. Refuses what would not give the same bits everywhere. */
lk_status lk_check_call(const lk_expert_shape *shape, int count, const uint8_t *encoded, int rows,
                        const int32_t *experts, const float *gates, int slots) {
    for (int i = 0; i < rows * slots; i++) {
        if (experts[i] < -1 || experts[i] >= count) return LK_BAD_EXPERT;
        if (!(fabsf(gates[i]) < INFINITY)) return LK_BAD_GATE;
    }
    return are_rows_valid(shape->gate.format, encoded, rows, shape->width) ? LK_OK : LK_BAD_ROW;
}

static void decode_rows(void *argument, int first, int count) {
    const experts_job *job = argument;
    lk_format format = job->shape->gate.format;
    size_t row_bytes = encoded_row_bytes(format, job->shape->width);
    for (int row = first; row < first + count; row++)
        decode_input(format, job->encoded + row * row_bytes, job->shape->width, job->inputs + row * job->input_bytes);
}

/* A counting sort. Empty slots, and routes to an expert without weights, are left out. */
static void group_routes(experts_job *job, const uint8_t *const *weights, int count, int *starts,
                         const int32_t *experts, const float *gates, int rows, int slots) {
#define RUNS_HERE(expert) ((unsigned)(expert) < (unsigned)count && weights[expert])
    for (int i = 0; i < rows * slots; i++)
        if (RUNS_HERE(experts[i])) starts[experts[i]]++;
    for (int expert = 0, first = 0; expert < count; expert++) {
        int left = starts[expert];
        starts[expert] = first;
        for (int parts = ceil_div(left, BATCH); parts; parts--) {
            int size = left / parts;
            job->groups[job->group_count++] = (group){weights[expert], first, size};
            first += size, left -= size;
        }
    }
    for (int i = 0; i < rows * slots; i++)
        if (RUNS_HERE(experts[i])) job->routes[starts[experts[i]]++] = (route){i / slots, gates[i]};
}

/* Adds to `sums`. `weights` has `count` entries; `experts` and `gates` are [rows][slots]. */
lk_status lk_experts(const lk_expert_shape *shape, const uint8_t *const *weights, int count,
                     const uint8_t *encoded, int rows, const int32_t *experts, const float *gates,
                     int slots, int64_t *sums) {
    standard_floats();
    lk_status status = lk_check_call(shape, count, encoded, rows, experts, gates, slots);
    if (status) return status;

    experts_job job = {.shape = shape, .encoded = encoded, .sums = sums};
    job.width_blocks = ceil_div(shape->width, BLOCK);
    job.inner_blocks = ceil_div(shape->inner, BLOCK);
    job.gate_strip = strip_bytes(shape->gate.format, job.width_blocks);
    job.up_strip = strip_bytes(shape->up.format, job.width_blocks);
    job.down_strip = strip_bytes(shape->down.format, job.inner_blocks);
    job.down_offset = job.inner_blocks * (job.gate_strip + job.up_strip);
    job.bias_offset = job.down_offset + job.width_blocks * job.down_strip;
    job.input_bytes = job.width_blocks * input_block_bytes(shape->gate.format);
    job.hidden_bytes = job.inner_blocks * input_block_bytes(shape->down.format);
    job.slices = min_int(job.width_blocks, 8 * pool_threads()); /* enough that no thread waits long for the last */

    size_t routes = (size_t)rows * slots;
    size_t inputs = whole_lines(rows * job.input_bytes), hidden = whole_lines(routes * job.hidden_bytes);
    size_t lists = routes * (sizeof(group) + sizeof(route)) + count * sizeof(int);
    static spare kept;
    job.inputs = borrow(&kept, inputs + hidden + lists);
    if (!job.inputs) return LK_NO_MEMORY;
    job.hidden = job.inputs + inputs;
    job.groups = (group *)(job.hidden + hidden);
    job.routes = (route *)(job.groups + routes);
    int *starts = memset(job.routes + routes, 0, count * sizeof(int));

    parallel_rows(decode_rows, &job, rows);
    group_routes(&job, weights, count, starts, experts, gates, rows, slots);
    parallel(expand, &job, job.group_count * job.inner_blocks, pool_threads());
    parallel(contract, &job, job.slices, pool_threads());
    give_back(&kept, job.inputs);
    return job.overflowed ? LK_OVERFLOW : LK_OK;
}
