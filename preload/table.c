/* Which inodes belong to the model, and which blocks are here. $LUMABRI_MOUNT names a folder:
 *
 *   table                 the structs below
 *   present               the mirror's marks: a byte per block, zero while it is missing
 *   checked               the same, but zero until the proxy has checked the block for damage
 *   handles/N, data/N     for file number N
 *   proxy                 the proxy's socket
 *
 * The marks are mapped shared, so a block that arrives for one process is present for all. */
#include <stdatomic.h>
#include <stdlib.h>

#include "shim.h"

#define MAGIC "LUMOUNT2" /* the last character is the format's version */

struct inode {
    uint64_t number, device;
    uint64_t type; /* the S_IFMT bits of its mode */
    uint64_t file;
};

struct table {
    char magic[8];
    _Atomic uint64_t closed; /* set before the inodes are removed, and their numbers reused */
    uint64_t time;
    uint64_t file_count;
    struct file files[]; /* then three `struct inode` per file, sorted by number */
};

/* What this process has of its own. */
struct mount {
    const struct table *table;
    const _Atomic uint8_t *marks, *checked;
    char folder[PATH_MAX - 32];
    const uint8_t *_Atomic views[]; /* per file; see mirror.c */
};

static struct mount *_Atomic mount;

static void *map_part(const char *folder, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = libc()->open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return MAP_FAILED;
    size_t size = (size_t)libc()->lseek(fd, 0, SEEK_END);
    void *mapping = libc()->mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    return mapping;
}

/* Hooks run inside signal handlers and inside malloc, so memory comes straight from the kernel.
 * Should two threads race to get here, the loser's mappings merely go unused. */
static void load(void) {
    const char *folder = getenv("LUMABRI_MOUNT");
    if (!folder || strlen(folder) >= sizeof mount->folder) return;
    const struct table *table = map_part(folder, "table");
    const _Atomic uint8_t *marks = map_part(folder, "present");
    const _Atomic uint8_t *checked = map_part(folder, "checked");
    if (table == MAP_FAILED || marks == MAP_FAILED || checked == MAP_FAILED) return;
    if (memcmp(table->magic, MAGIC, 8) != 0) return;

    size_t size = sizeof *mount + table->file_count * sizeof *mount->views;
    struct mount *none = NULL, *mine = libc()->mmap(NULL, size, PROT_READ | PROT_WRITE,
                                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mine == MAP_FAILED) return;
    mine->table = table;
    mine->marks = marks;
    mine->checked = checked;
    strcpy(mine->folder, folder);
    atomic_compare_exchange_strong(&mount, &none, mine);
}

/* Without a table no inode is ours, and every hook is the function that it stands in front of. */
static const struct table *open_table(void) {
    static _Atomic bool tried;
    if (!tried) {
        int saved = errno;
        load();
        errno = saved;
        tried = true;
    }
    return mount && !mount->table->closed ? mount->table : NULL;
}

/* Before the program can change its environment, or start a thread. */
__attribute__((constructor)) static void start(void) {
    libc();
    open_table();
}

/* The inode with this number and type; on this device, unless `device` is NULL. */
static const struct file *search(const struct table *table, ino_t number, mode_t type,
                                 const dev_t *device) {
    if (!table) return NULL;
    const struct inode *inodes = (const struct inode *)(table->files + table->file_count);
    size_t count = 3 * table->file_count, low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (inodes[middle].number < number) low = middle + 1;
        else high = middle;
    }
    for (; low < count && inodes[low].number == number; low++)
        if (inodes[low].type == type && (!device || inodes[low].device == *device))
            return &table->files[inodes[low].file];
    return NULL;
}

const struct file *file_of_inode(dev_t device, ino_t inode, mode_t mode, off_t size) {
    const struct file *file = search(open_table(), inode, mode & S_IFMT, &device);
    /* If the proxy was killed and its mirror removed, a stranger may have the data's number. */
    return file && S_ISREG(mode) && (uint64_t)size != file->size ? NULL : file;
}

/* Even once the table is closed: a mapping keeps its file, and so the file's number and holes. */
const struct file *file_of_data_inode(ino_t inode) {
    return search(mount ? mount->table : NULL, inode, S_IFREG, NULL);
}

/* The kernel walks the path, so `..`, symbolic links and /dev/stdin all mean what they should. */
const struct file *file_at(int directory, const char *path, int at_flags) {
    struct stat status;
    int saved = errno;
    bool found = path && open_table() && libc()->fstatat(directory, path, &status, at_flags) == 0;
    errno = saved;
    return found ? file_of_inode(status.st_dev, status.st_ino, status.st_mode, status.st_size)
                 : NULL;
}

const struct file *file_of_handle(int fd) {
    struct stat status;
    int saved = errno;
    bool found = open_table() && libc()->fstat(fd, &status) == 0 && S_ISDIR(status.st_mode);
    errno = saved;
    return found ? search(open_table(), status.st_ino, S_IFDIR, &status.st_dev) : NULL;
}

/* The rest are for callers that have a file, and so know that there is a table. */

static size_t number_of(const struct file *file) { return (size_t)(file - mount->table->files); }

const uint8_t *table_bytes(uint64_t at) { return (const uint8_t *)mount->table + at; }
const char *mount_folder(void) { return mount->folder; }
time_t mount_time(void) { return (time_t)mount->table->time; }
const uint8_t *_Atomic *view_slot(const struct file *f) { return &mount->views[number_of(f)]; }

bool is_readable(const struct file *file, uint64_t block) {
    return atomic_load_explicit(&mount->marks[file->first_block + block], memory_order_acquire) &&
           atomic_load_explicit(&mount->checked[file->first_block + block], memory_order_acquire);
}

const char *data_path(const struct file *file, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/data/%zu", mount->folder, number_of(file));
    return path;
}

const char *handle_path(const struct file *file, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/handles/%zu", mount->folder, number_of(file));
    return path;
}
