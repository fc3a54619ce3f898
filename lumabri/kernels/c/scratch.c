#include "scratch.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_KEPT_BYTES = 64 << 20 };

/* The caller's memory follows this. */
typedef struct {
    _Alignas(64) size_t bytes;
} header;

void *borrow(spare *kept, size_t bytes) {
    header *buffer = atomic_exchange(kept, NULL);
    if (!buffer || buffer->bytes < bytes) {
        free(buffer);
        bytes = whole_lines(bytes + bytes / 8); /* attention asks for a little more at each token */
        buffer = aligned_alloc(64, sizeof *buffer + bytes);
        if (!buffer) return NULL;
        buffer->bytes = bytes;
    }
    return buffer + 1;
}

void give_back(spare *kept, void *borrowed) {
    header *buffer = (header *)borrowed - 1;
    free(buffer->bytes > MOST_KEPT_BYTES ? buffer : atomic_exchange(kept, buffer));
}
