/* Threads, and the floating-point mode that each of them must be in. */
#pragma once

#include <pthread.h>
#include <stdint.h>

/* Rounds to nearest and keeps denormals, whatever another library has set. Every kernel starts
 * with this. The mode stays, so numpy's steps between two kernels get it too. */
void standard_floats(void);

int64_t now_ns(void);

/* One turn of a spin. Now and then it offers the core to whoever else wants it. */
void relax(unsigned turn);

/* One that takes no signals, and never ends. Returns whether it has started. */
int start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

enum { MAX_THREADS = 256 };

/* `thread` is below the `threads` given to parallel(), and differs between concurrent tasks. */
typedef void task_function(void *job, int task, int thread);

int pool_threads(void);

/* Wakes the workers, so that they are ready for a job that is about to come. */
void rouse_pool(void);

/* Runs tasks 0 to count - 1 on at most `threads` threads, the caller's included. Tasks write
 * disjoint outputs, so who runs which cannot show in the result. */
void parallel(task_function *run, void *job, int count, int threads);

/* For steps that treat each row alone: runs them on all the threads, a few rows at a time. */
typedef void rows_function(void *job, int first, int count);
void parallel_rows(rows_function *run, void *job, int rows);
