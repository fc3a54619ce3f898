/* Rows times the pieces of a dense matrix that are in the format WEIGHTS, with the bits of c/matmul.c.
 *
 * A grid's x is a batch of rows, so that those which share weights run together and meet in the
 * cache. Its y is a strip, and its z a piece.
 */
#include "product.h"

/* Whole strips of one group. dense.py has the same layout. */
struct piece {
    const uint8_t *weights;
    int64_t group;  /* whose inputs it reads */
    int64_t column; /* of its first output. Any before column 0 are not wanted. */
    int64_t rows;   /* the outputs that it makes */
};

/* `inputs` is [groups][count][blocks]. `out` is [count][width], and is in the host's pinned RAM,
 * which saves a copy and its latency. */
extern "C" __global__ void __launch_bounds__(THREADS, 3)
multiply(const piece *pieces, const wire_block *inputs, float *out, int64_t count, int64_t blocks,
         int64_t width) {
    piece own = pieces[blockIdx.z];
    if (blockIdx.y * BLOCK >= own.rows) return;
    int first = blockIdx.x * BATCH, batch = min_int(BATCH, (int)count - first);
    inputs += (own.group * count + first) * blocks;
    auto input = [=](int i) { return inputs + i * (int)blocks; };
    const uint8_t *strip = own.weights + blockIdx.y * strip_bytes<WEIGHTS>((int)blocks);
    float y = product<WEIGHTS>(strip, (int)blocks, input, batch);

    int i = threadIdx.x / BLOCK, row = blockIdx.y * BLOCK + threadIdx.x % BLOCK;
    int64_t column = own.column + row;
    if (i < batch && row < own.rows && column >= 0) out[(first + i) * width + column] = y;
}
