/* Keeps a core from sleeping while its thread waits a moment for the network.
 *
 * A core that has slept is slow to wake, and then finds its caches cold. So a thread of the lowest
 * priority spins in the waiter's place, where any other thread of this program displaces it at once.
 */
#include "kernels.h"
#include "pool.h"
#include "system.h"

/* It spins for no longer than this, and not at all after a wait that was longer. */
enum { BRIEF_NS = 4000000 };

static struct {
    pthread_once_t once;
    pthread_t thread;
    atomic_int exists, core;
    atomic_uint waits; /* that have begun */
    _Atomic int64_t until_ns;
} spinner = {.once = PTHREAD_ONCE_INIT, .core = -1};

static _Thread_local int64_t began_ns;
static _Thread_local int was_brief;

static void *spin(void *unused) {
    for (;;) {
        unsigned waits = spinner.waits;
        for (unsigned turn = 0; now_ns() < spinner.until_ns; turn++) relax(turn);
        sleep_while(&spinner.waits, waits);
    }
    return unused;
}

static void forget_spinner(void) { spinner.exists = 0; }

static void start_spinner(void) {
    pthread_atfork(NULL, NULL, forget_spinner);
    spinner.exists = start_thread(&spinner.thread, spin, NULL) && give_way_to_all(spinner.thread);
}

void lk_begin_wait(void) {
    began_ns = now_ns();
    if (!was_brief) return;
    pthread_once(&spinner.once, start_spinner);
    if (!spinner.exists) return;
    int core = current_core();
    if (atomic_exchange(&spinner.core, core) != core) move_to_core(spinner.thread, core);
    spinner.until_ns = began_ns + BRIEF_NS;
    spinner.waits++;
    wake_all(&spinner.waits);
}

void lk_end_wait(void) {
    int64_t own_ns = began_ns + BRIEF_NS; /* A thread that began to wait later keeps the spinner. */
    was_brief = now_ns() < own_ns;
    atomic_compare_exchange_strong(&spinner.until_ns, &own_ns, 0);
    if (was_brief) rouse_pool();
}
