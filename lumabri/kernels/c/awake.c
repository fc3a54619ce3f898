/* Keeps a core from sleeping while its thread waits a moment for the network.
 *
 * A core that has slept is slow to wake, and then finds its caches cold. So a thread of the lowest
 * priority spins in the waiter's place, where anything else that can run displaces it at once.
 */
#include "kernels.h"
#include "pool.h"
#include "system.h"

/* It spins for no longer than this, and not at all after a wait that was longer. */
enum { BRIEF_NS = 4000000 };

static struct {
    pthread_once_t once;
    pthread_t thread;
    atomic_int is_hired, core;
    atomic_uint calls;
    _Atomic int64_t until_ns;
} spinner = {.once = PTHREAD_ONCE_INIT, .core = -1};

static _Thread_local int64_t began_ns;
static _Thread_local int was_brief;

static void *spin(void *unused) {
    for (;;) {
        unsigned calls = spinner.calls;
        for (unsigned turn = 0; now_ns() < spinner.until_ns; turn++) relax(turn);
        sleep_while(&spinner.calls, calls);
    }
    return unused;
}

static void hire(void) {
    spinner.is_hired = start_thread(&spinner.thread, spin, NULL) && give_way_to_all(spinner.thread);
}

void lk_begin_wait(void) {
    began_ns = now_ns();
    if (!was_brief) return;
    pthread_once(&spinner.once, hire);
    if (!spinner.is_hired) return;
    int core = current_core();
    if (atomic_exchange(&spinner.core, core) != core) move_to_core(spinner.thread, core);
    spinner.until_ns = began_ns + BRIEF_NS;
    spinner.calls++;
    wake_all(&spinner.calls);
}

void lk_end_wait(void) {
    int64_t own_ns = began_ns + BRIEF_NS; /* A thread that began to wait later keeps the spinner. */
    was_brief = now_ns() < own_ns;
    atomic_compare_exchange_strong(&spinner.until_ns, &own_ns, 0);
    rouse_pool();
}
