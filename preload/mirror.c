/* Reads the sparse data files. One rule keeps holes and damage out: no byte is read or mapped
 * before `fetch` has seen its block marked present and checked. */
#include <stdatomic.h>

#include "shim.h"

/* Up to this size, copying from a mapping beats opening the data file for one read. Beyond it the
 * open is lost in the noise, and pread keeps the model out of the program's resident memory. */
#define SMALL_READ_BYTES (64 * 1024)

/* The first block of the range that is not here or not yet checked, or -1. */
static int64_t first_missing(const struct file *file, uint64_t offset, uint64_t size) {
    if (size == 0) return -1;
    for (uint64_t block = offset / BLOCK_BYTES; block * BLOCK_BYTES < offset + size; block++)
        if (!is_readable(file, block)) return (int64_t)block;
    return -1;
}

bool is_complete(const struct file *file) { return first_missing(file, 0, file->size) < 0; }

/* How much of a range lies inside the file. */
size_t clip(const struct file *file, uint64_t offset, size_t size) {
    return offset < file->size ? MIN(size, file->size - offset) : 0;
}

/* The proxy's word is never taken: after the call, the marks alone say whether it worked. */
bool fetch(const struct file *file, uint64_t offset, uint64_t size) {
    size = clip(file, offset, size);
    int64_t missing = first_missing(file, offset, size);
    if (missing < 0) return true;
    int saved = errno;
    uint64_t start = (uint64_t)missing * BLOCK_BYTES;
    call_proxy(file, start, offset + size - start);
    bool arrived = first_missing(file, offset, size) < 0;
    errno = arrived ? saved : EIO;
    return arrived;
}

/* Fetches a range, and gives a descriptor for reading that range only. Close it before the hook
 * returns: programs close and dup2 over descriptors that they never opened. */
int open_data(const struct file *file, uint64_t offset, uint64_t size) {
    char path[PATH_MAX];
    if (!fetch(file, offset, size)) return -1;
    int fd = libc()->open(data_path(file, path), O_RDONLY | O_CLOEXEC);
    return fd < 0 ? fail(EIO) : fd;
}

void close_quietly(int fd) {
    int saved = errno;
    close(fd);
    errno = saved;
}

/* The whole data file, mapped on first use and for good; NULL if there is no room for that. */
static const uint8_t *view_of(const struct file *file) {
    const uint8_t *view = *view_slot(file);
    if (view) return view;
    int fd = open_data(file, 0, 0);
    if (fd < 0) return NULL;
    void *mine = libc()->mmap(NULL, file->size, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    if (mine == MAP_FAILED) return NULL;
    if (atomic_compare_exchange_strong(view_slot(file), &view, mine)) return mine;
    munmap(mine, file->size); /* another thread was quicker */
    return view;
}

/* Delivers all of a range that lies inside the file, or fails. */
bool copy_out(const struct file *file, void *buffer, uint64_t offset, size_t size) {
    if (size == 0) return true;
    if (!fetch(file, offset, size)) return false;

    const uint8_t *view = size <= SMALL_READ_BYTES ? view_of(file) : NULL;
    if (view) {
        memcpy(buffer, view + offset, size);
        return true;
    }
    int fd = open_data(file, offset, size);
    if (fd < 0) return false;
    ssize_t count = libc()->pread(fd, buffer, size, (off_t)offset);
    close(fd);
    if (count != (ssize_t)size) errno = EIO;
    return count == (ssize_t)size;
}
