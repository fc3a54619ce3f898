/* What the kernels need of the operating system. Only system.c knows which one it is. */
#include <pthread.h>
#include <stdatomic.h>

/* Sleep unless `word` has changed from `seen`. It may also return for no reason. */
void sleep_while(atomic_uint *word, unsigned seen);

/* Call this after changing `word`. */
void wake_all(atomic_uint *word);

/* Let a thread run only where nothing else wants to. Returns whether the system can do that, and
 * only then may the next two be called. */
int give_way_to_all(pthread_t thread);
int current_core(void);
void move_to_core(pthread_t thread, int core);

/* Whether an ARM processor has the instructions for dot products of bytes. */
int has_arm_dot_product(void);
