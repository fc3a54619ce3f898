/* CUDA's built-ins on the host. The kernels' own source is compiled against this.
 *
 * A block's threads are coroutines that take turns between barriers. To expose races, the turns
 * run forwards in one block and backwards in the next, and shared memory starts as NaNs.
 */
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define INLINE static inline
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared")))
#define __syncthreads() yield(__LINE__)

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

INLINE float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
template <typename T> INLINE T __ldg(const T *address) { return *address; }
INLINE void prefetch(const void *address) { *(const volatile char *)address; }
INLINE void atomicAdd(uint64_t *address, uint64_t value) { *address += value; }

INLINE int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

/* Each of the low four nibbles of `selector` picks one of the eight bytes, by its low three bits. */
INLINE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    auto pick = [=](int i) { return (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 15, EXITED = -1 };
typedef void kernel(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
extern char __start_shared[], __stop_shared[];

static jmp_buf scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static int stopped_at[MOST_THREADS]; /* the line of a barrier, or EXITED */
static kernel *running;
static const uint64_t *given;

static __attribute__((noinline)) void yield(int line) {
    stopped_at[threadIdx.x] = line;
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void thread_main() {
    for (;;) yield(EXITED), running(given[0], given[1], given[2], given[3], given[4], given[5]);
}

static __attribute__((noinline)) void create(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static __attribute__((noinline)) void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}

/* Returns 1 if the threads of a block did not all meet at the same barriers. */
extern "C" int launch(kernel *function, unsigned x, unsigned y, unsigned z, unsigned size,
                      const uint64_t *arguments) {
    running = function, given = arguments, gridDim = {x, y, z};
    for (unsigned thread = 0; thread < size; thread++)
        if (stopped_at[thread] != EXITED) create(thread);
    for (unsigned block = 0; block < x * y * z; block++) {
        blockIdx = {block % x, block / x % y, block / x / y};
        memset(__start_shared, 0xff, __stop_shared - __start_shared);
        do {
            for (unsigned turn = 0; turn < size; turn++) resume(block % 2 ? size - 1 - turn : turn);
            for (unsigned thread = 0; thread < size; thread++)
                if (stopped_at[thread] != stopped_at[0]) return 1;
        } while (stopped_at[0] != EXITED);
    }
    return 0;
}
