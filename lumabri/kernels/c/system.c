/* All of the kernels that differs between operating systems. Tests build the portable forms on
 * Linux too, by leaving __linux__ undefined. */
#define _GNU_SOURCE
#include "system.h"

#if defined(__linux__)
#include <limits.h>
#include <linux/futex.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

void sleep_while(atomic_uint *word, unsigned seen) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void wake_all(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

#else
#include <pthread.h>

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
