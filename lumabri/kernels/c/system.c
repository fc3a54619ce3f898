/* All of the kernels that differs between operating systems. Tests build the portable forms on
 * Linux too, by leaving __linux__ undefined. */
#define _GNU_SOURCE
#include "system.h"

#if defined(__linux__)
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

void sleep_while(atomic_uint *word, unsigned seen) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void wake_all(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

int give_way_to_all(pthread_t thread) {
    return !pthread_setschedparam(thread, SCHED_IDLE, &(struct sched_param){0});
}

int current_core(void) { return sched_getcpu(); }

void move_to_core(pthread_t thread, int core) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_setaffinity_np(thread, sizeof cores, &cores);
}

#else

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

void sleep_while(atomic_uint *word, unsigned seen) {
    pthread_mutex_lock(&lock);
    if (*word == seen) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

/* Taking the lock waits for a thread that has seen the old value, and is not yet asleep. */
void wake_all(atomic_uint *word) {
    (void)word;
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

int give_way_to_all(pthread_t thread) { return (void)thread, 0; }
int current_core(void) { return 0; }
void move_to_core(pthread_t thread, int core) { (void)thread, (void)core; }

#endif

int has_arm_dot_product(void) {
#if defined(__aarch64__) && defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    return 1; /* Every Mac with an ARM processor has them. */
#else
    return 0;
#endif
}
