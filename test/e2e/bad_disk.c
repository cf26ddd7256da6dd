// Preloaded into dstrain, to make its disk slow, full or lockless, and to see the order of its flushes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

static const char* option(const char* name) {
  return strcmp(program_invocation_short_name, "dstrain") == 0 ? getenv(name) : NULL;
}

static int names(const char* name, const char* path) { return option(name) && strstr(path, option(name)); }

static void trace(const char* call, const char* path) {
  if (!option("DISK_TRACE")) return;
  const int file = open(option("DISK_TRACE"), O_WRONLY | O_APPEND | O_CREAT, 0644);
  dprintf(file, "%s %s\n", call, path);
  close(file);
}

// As if the signal came while the libraries were still loading.
__attribute__((constructor)) static void signal_early(void) {
  if (option("EARLY_SIGNAL")) raise(atoi(option("EARLY_SIGNAL")));
}

int fsync(int file) {
  char link[64];
  char path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) < 0) return -1;
  if (names("DISK_SLOW", path)) sleep(7);
  if (names("DISK_FULL", path)) return errno = ENOSPC, -1;
  const int status = ((int (*)(int))dlsym(RTLD_NEXT, "fsync"))(file);
  trace("fsync", path);
  return status;
}

int rename(const char* from, const char* to) {
  trace("rename", to);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

// A file that did not fit is slow to go, and slower for a sweep of its folder than for its writer. So if the
// two overlap, the sweep lists a file that is gone when it comes to remove it.
int unlink(const char* path) {
  if (names("DISK_FULL", path)) usleep(200 * 1000);
  return ((int (*)(const char*))dlsym(RTLD_NEXT, "unlink"))(path);
}

int unlinkat(int folder, const char* path, int flags) {
  if (names("DISK_FULL", path)) usleep(600 * 1000);
  return ((int (*)(int, const char*, int))dlsym(RTLD_NEXT, "unlinkat"))(folder, path, flags);
}

int flock(int file, int operation) {
  if (option("DISK_LOCKLESS")) return errno = ENOSYS, -1;
  return ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(file, operation);
}

int statvfs(const char* path, struct statvfs* disk) {
  const int status = ((int (*)(const char*, struct statvfs*))dlsym(RTLD_NEXT, "statvfs"))(path, disk);
  if (status == 0 && option("DISK_FREE_BYTES")) disk->f_bavail = atol(option("DISK_FREE_BYTES")) / disk->f_frsize;
  return status;
}
