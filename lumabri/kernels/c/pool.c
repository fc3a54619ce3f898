/* A thread pool for jobs that last microseconds.
 *
 * Each thread starts on its own run of consecutive tasks, which keeps its reads sequential, and
 * then takes what is left of the others'. The caller never waits for a worker that has not joined,
 * so one that is asleep or has lost its core delays nobody.
 */
#include "pool.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"
#include "scalar.h"
#include "system.h"

/* Long enough to bridge the Python between two kernels. Short enough to leave the core to a peer
 * process on this machine while we wait for its reply. */
enum { SPIN_NS = 60000 };

/* After rouse_pool(): long enough for Python to turn a message into a job. */
enum { ROUSED_NS = 200000 };

static struct {
    task_function *run;
    void *job;
    int threads;
    struct {
        _Alignas(64) atomic_int next;
        int end;
    } shares[MAX_THREADS];
    _Alignas(64) atomic_uint epoch; /* odd while a job is open */
    _Alignas(64) atomic_int joined;
    _Alignas(64) atomic_int sleepers;
    atomic_int wanted;
    atomic_flag busy;
    int workers;
} pool = {.wanted = 1, .busy = ATOMIC_FLAG_INIT};

void lk_set_threads(int count) { pool.wanted = max_int(1, min_int(count, MAX_THREADS)); }
int pool_threads(void) { return pool.wanted; }

int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

void relax(unsigned turn) {
    if (turn % 256 == 255) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int has_started = !pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

static void drain(int thread) {
    for (int i = 0; i < pool.threads; i++) {
        int owner = (thread + i) % pool.threads, task;
        while ((task = pool.shares[owner].next++) < pool.shares[owner].end)
            pool.run(pool.job, task, thread);
    }
}

static unsigned await_job(unsigned last) {
    int64_t sleep_at = now_ns() + SPIN_NS;
    for (unsigned turn = 0;; turn++) {
        unsigned epoch = pool.epoch;
        if (epoch % 2 && epoch != last) return epoch;
        relax(turn);
        if (turn % 64 == 0 && now_ns() > sleep_at) {
            pool.sleepers++;
            sleep_while(&pool.epoch, epoch);
            pool.sleepers--;
            sleep_at = now_ns() + ROUSED_NS;
        }
    }
}

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument;
    standard_floats();
    for (unsigned epoch = 0;;) {
        epoch = await_job(epoch);
        pool.joined++; /* first, so that a job seen open below cannot be replaced under us */
        if (pool.epoch == epoch && thread < pool.threads) drain(thread);
        pool.joined--;
    }
    return NULL;
}

/* If one cannot start, the others do its share. */
static void hire(int workers) {
    for (pthread_t worker; pool.workers < workers;)
        start_thread(&worker, work, (void *)(intptr_t)++pool.workers);
}

void rouse_pool(void) {
    if (pool.sleepers) wake_all(&pool.epoch);
}

void parallel(task_function *run, void *job, int count, int threads) {
    threads = min_int(threads, count);
    if (threads <= 1 || atomic_flag_test_and_set(&pool.busy)) {
        for (int task = 0; task < count; task++) run(job, task, 0);
        return;
    }
    if (pool.workers < threads - 1) hire(threads - 1);
    pool.run = run, pool.job = job, pool.threads = threads;
    for (int i = 0; i < threads; i++) {
        int first = (int)((int64_t)count * i / threads);
        atomic_store_explicit(&pool.shares[i].next, first, memory_order_relaxed);
        pool.shares[i].end = (int)((int64_t)count * (i + 1) / threads);
    }
    pool.epoch++;
    rouse_pool();
    drain(0);
    pool.epoch++;
    for (unsigned turn = 0; pool.joined; turn++) relax(turn);
    atomic_flag_clear(&pool.busy);
}

enum { ROWS_PER_TASK = 16 };

typedef struct {
    rows_function *run;
    void *job;
    int rows;
} rows_job;

static void run_rows(void *argument, int task, int thread) {
    (void)thread;
    const rows_job *all = argument;
    int first = task * ROWS_PER_TASK;
    all->run(all->job, first, min_int(ROWS_PER_TASK, all->rows - first));
}

void parallel_rows(rows_function *run, void *job, int rows) {
    parallel(run_rows, &(rows_job){run, job, rows}, ceil_div(rows, ROWS_PER_TASK), pool_threads());
}
