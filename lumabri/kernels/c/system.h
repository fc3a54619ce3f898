/* What the kernels need of the operating system. Only system.c knows which one it is. */
#include <stdatomic.h>

/* Sleep unless `word` has changed from `seen`. It may also return for no reason. */
void sleep_while(atomic_uint *word, unsigned seen);

/* Call this after changing `word`. */
void wake_all(atomic_uint *word);

/* Whether an ARM processor has the instructions for dot products of bytes. */
int has_arm_dot_product(void);
