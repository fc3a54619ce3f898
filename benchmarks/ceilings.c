/* What this machine's memory and integer units can do at best. machine.py calls it.
 *
 * The work is shared out by the kernels' own pool, in which a quick core takes over from a slow one.
 * With fixed shares, a core that a neighbour slows would lower the ceiling more than the engine.
 */
#include "lanes.h"
#include "pool.h"

enum { TASK_BYTES = 1 << 20, CHAINS = WIDE_REGISTERS ? 12 : 4, TASK_TURNS = 1 << 11, STEPS = BLOCK / 4 };

static volatile float sink;

typedef struct {
    const uint8_t *memory;
    int streams, ahead_bytes;
} reading;

static void read_some(void *argument, int task, int thread) {
    (void)thread;
    reading job = *(const reading *)argument;
    size_t share = TASK_BYTES / job.streams / 64 * 64;
    const uint8_t *start = job.memory + (size_t)task * TASK_BYTES;
    uint64_t total = 0;
    for (const uint8_t *at = start; at < start + share; at += 64) {
        for (int s = 0; s < job.streams; s++) {
            __builtin_prefetch(at + s * share + job.ahead_bytes);
            total += *(const uint64_t *)(at + s * share);
        }
    }
    sink = (float)total;
}

/* Reads one word of each line, from several places at once. Returns the bytes that it passed over. */
double read_memory(const uint8_t *memory, size_t bytes, int streams, int ahead_bytes, int threads) {
    parallel(read_some, &(reading){memory, streams, ahead_bytes}, (int)(bytes / TASK_BYTES), threads);
    return (double)(bytes / TASK_BYTES) * (TASK_BYTES / streams / 64 * 64) * streams;
}

#define EACH_CHAIN UNROLLED for (int c = 0; c < CHAINS; c++)

INLINE void multiply_codes(const uint8_t *memory, int are_small) {
    quad weights = load_quad(memory);
    ints sums[CHAINS];
    tally tallies[CHAINS];
    EACH_CHAIN sums[c] = dot_start(c), tallies[c] = tally_start();
    for (int turn = 0; turn < TASK_TURNS; turn++) {
        const int8_t *x = (const int8_t *)memory + turn % 8 * 64;
        UNROLLED for (int step = 0; step < STEPS; step++) EACH_CHAIN {
            const int8_t *four = x + 4 * (c * STEPS + step);
            if (are_small) tallies[c] = tally_dot(tallies[c], weights, four, step == STEPS - 1);
            else sums[c] = dot(sums[c], weights, four);
        }
    }
    float out[LANES];
    EACH_CHAIN store(out, to_floats(are_small ? tally_total(tallies[c]) : sums[c])), sink += out[0] + out[LANES - 1];
}

static void multiply_bytes(void *memory, int task, int thread) { (void)task, (void)thread, multiply_codes(memory, 0); }
static void multiply_nibbles(void *memory, int task, int thread) { (void)task, (void)thread, multiply_codes(memory, 1); }

/* Multiplies by codes of 4 or 8 bits, as the kernels do. Returns how many multiply-adds it made. */
double multiply_adds(uint8_t *memory, int bits, int threads) {
    int tasks = 256 * threads;
    parallel(bits == 4 ? multiply_nibbles : multiply_bytes, memory, tasks, threads);
    return (double)tasks * TASK_TURNS * CHAINS * BLOCK * LANES;
}
