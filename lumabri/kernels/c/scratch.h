/* Working memory that outlasts a call.
 *
 * malloc hands large blocks back to the system, so each layer of a prompt would fault its buffers in
 * anew. Each kernel keeps its last buffer in a `spare` instead. Spares belong to kernels and not to
 * threads, so a server's many threads do not multiply them. A call that finds one taken makes its own.
 */
#pragma once
#include <stddef.h>

typedef void *_Atomic spare;

/* Aligned to 64 bytes, and not cleared. It is null if there is no memory. */
void *borrow(spare *kept, size_t bytes);
void give_back(spare *kept, void *borrowed);

/* Parts of one buffer stay aligned if their sizes pass through this. */
static inline size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }
