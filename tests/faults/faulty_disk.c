/* A disk that fails on demand, and remembers what was synced. Preloaded into the process under test, SQLite and all.
 *
 * DISK_ROOT    only calls on files below it count
 * DISK_STATE   a folder. Its `control` holds the struct below, which the test changes while the process runs.
 *              For each synced file or folder it gets a copy of the content or the listing, named by inode.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { NONE, ONCE, FULL, POWER_CUT };
static struct { long mode, countdown; } *control;
static const char *root, *state;

__attribute__((constructor)) static void start(void) {
    char path[PATH_MAX];
    root = getenv("DISK_ROOT"), state = getenv("DISK_STATE");
    snprintf(path, sizeof path, "%s/control", state);
    int file = open(path, O_RDWR);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

static int below_root(const char *path) { return control && !strncmp(path, root, strlen(root)); }

static int on_disk(int file) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && below_root(path);
}

static int fails(void) {
    long left = control->mode == NONE ? 1 : __atomic_sub_fetch(&control->countdown, 1, __ATOMIC_SEQ_CST);
    if (left > 0 || (left < 0 && control->mode == ONCE)) return 0;
    if (control->mode == POWER_CUT) kill(getpid(), SIGKILL);
    errno = control->mode == FULL ? ENOSPC : EIO;
    return 1;
}

static void remember(int file) {
    char self[64], kept[PATH_MAX], draft[PATH_MAX + 32];
    struct stat status;
    fstat(file, &status);
    snprintf(self, sizeof self, "/proc/self/fd/%d", file);
    snprintf(kept, sizeof kept, "%s/%lu", state, status.st_ino);
    snprintf(draft, sizeof draft, "%s.%d", kept, gettid());
    int copy = open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (S_ISDIR(status.st_mode)) {
        DIR *folder = opendir(self);
        for (struct dirent *entry; (entry = readdir(folder));)
            dprintf(copy, "%lu %d %s\n", entry->d_ino, entry->d_type == DT_DIR, entry->d_name);
        closedir(folder);
    } else {
        /* Through this descriptor, since closing another would drop SQLite's locks; by name if it is write-only. */
        int readable = (fcntl(file, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(self, O_RDONLY) : file;
        for (off_t at = 0; sendfile(copy, readable, &at, 1 << 24) > 0;) {}
        if (readable != file) close(readable);
    }
    close(copy);
    REAL(rename)(draft, kept);
    strcat(kept, ".pin"); /* so that the inode is not used again */
    linkat(AT_FDCWD, self, AT_FDCWD, kept, AT_SYMLINK_FOLLOW);
}

int fsync(int file) {
    if (!on_disk(file)) return REAL(fsync)(file);
    if (fails()) return -1;
    remember(file);
    return 0;
}

int fdatasync(int file) { return fsync(file); }

ssize_t write(int file, const void *data, size_t size) {
    return on_disk(file) && fails() ? -1 : REAL(write)(file, data, size);
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    return on_disk(file) && fails() ? -1 : REAL(pwrite64)(file, data, size, at);
}

int rename(const char *from, const char *to) { return below_root(to) && fails() ? -1 : REAL(rename)(from, to); }
