/* liblumabri.so lets an unmodified program read a model that is not on this disk.
 *
 * The bytes end up in the mirror: sparse files of true size, filled a block at a time. Giving the
 * program a descriptor to such a file would be easy, and wrong, for every call that we had not
 * thought of would read the holes as zeros. So each model file is three different inodes:
 *
 *   the entry    has the file's name, in the model's folder. It is a socket, which the kernel
 *                refuses to open.
 *   the handle   is what `open` returns while blocks are missing. It is a directory. The kernel
 *                refuses to read, map or copy it, however it is asked and even for root, yet it
 *                keeps an offset for it, shared through dup, fork and exec like any other.
 *   the data     is the sparse file. The program gets it only once every block is here and checked.
 *
 * Whatever goes around the shim therefore gets an error, and the shim's whole work is to turn the
 * calls that it does know into successes. It recognises the three by inode number. So it parses no
 * paths, holds no descriptor between calls, and takes no locks; and `close`, `dup`, `chdir`,
 * `fork` and `exec` need no hooks.
 *
 * The files read best in this order: libc.c, table.c, mirror.c, proxy.c, http2.c, then the hooks,
 * from open.c and read.c on. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "libc.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* The most that Linux moves in one call. */
#define MAX_TRANSFER_BYTES ((size_t)0x7ffff000)

static inline int fail(int error) {
    errno = error;
    return -1;
}

/* table.c: what the proxy has published about the model. lumabri/mount/table.py writes it. */

#define BLOCK_BYTES ((uint64_t)1 << 20)

struct file {
    uint64_t size;
    uint64_t entry_device, entry_inode;
    uint64_t request_at, request_size; /* a ReadRange request for this file, less the range */
    uint64_t first_block;              /* blocks are numbered across the whole model */
};

/* Each of these gives the model file that is meant, or NULL, and leaves errno alone. */
const struct file *file_of_inode(dev_t device, ino_t inode, mode_t mode, off_t size);
const struct file *file_at(int directory, const char *path, int at_flags);
const struct file *file_of_handle(int fd);
const struct file *file_of_data_inode(ino_t inode);

const uint8_t *table_bytes(uint64_t at);
bool is_readable(const struct file *file, uint64_t block); /* here, and checked for damage */
const char *mount_folder(void);
time_t mount_time(void);
const char *data_path(const struct file *file, char path[PATH_MAX]);
const char *handle_path(const struct file *file, char path[PATH_MAX]);
const uint8_t *_Atomic *view_slot(const struct file *file);

/* mirror.c: the only code that touches the data. Failures set errno to EIO. */

bool is_complete(const struct file *file);
size_t clip(const struct file *file, uint64_t offset, size_t size);
bool fetch(const struct file *file, uint64_t offset, uint64_t size);
int open_data(const struct file *file, uint64_t offset, uint64_t size);
void close_quietly(int fd);
bool copy_out(const struct file *file, void *buffer, uint64_t offset, size_t size);

/* proxy.c */

void call_proxy(const struct file *file, uint64_t offset, uint64_t size);
