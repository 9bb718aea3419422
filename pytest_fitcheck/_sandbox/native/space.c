// The bound on the scratch space.
//
// A quota needs privileges, so the space is measured from time to time. That takes a walk, which
// is made at once when the disk's free space falls far enough, and otherwise only now and then.
#include <ftw.h>
#include <sys/statvfs.h>

#include "sandbox.h"

enum { CHECKS_BETWEEN_WALKS = 100, BLOCK = 512, OPEN_FOLDERS = 32 };

typedef struct {
  ino_t *numbers;
  size_t count;
} Inodes;

static struct {
  dev_t device;
  uint64_t used_bytes, free_bytes;  // at the last walk
  unsigned checks;
} space;

static uint64_t free_bytes(void) {
  struct statvfs disk;
  return statvfs(settings.folder, &disk) ? 0 : (uint64_t)disk.f_bavail * disk.f_frsize;
}

// The bound is at most half of what is free, so that a dry run never fills the disk.
void start_counting_space(void) {
  struct stat status;
  if (stat(settings.folder, &status)) die("the scratch space is missing");
  space.device = status.st_dev;
  space.free_bytes = free_bytes();
  if (settings.most_bytes > space.free_bytes / 2) settings.most_bytes = space.free_bytes / 2;
}

static int add_file(const char *path, const struct stat *status, int kind, struct FTW *position) {
  (void)path;
  (void)position;
  if (kind == FTW_NS || !status->st_nlink) return 0;
  space.used_bytes += status->st_blocks * BLOCK / (kind == FTW_F ? status->st_nlink : 1);
  return 0;
}

// Counts a file that has no name, once however many descriptors lead to it.
static void add_unnamed_file(const OpenFile *file, void *context) {
  const struct stat *status = &file->status;
  Inodes *seen = context;
  if (status->st_nlink || status->st_dev != space.device) return;
  for (size_t i = 0; i < seen->count; i++) {
    if (seen->numbers[i] == status->st_ino) return;
  }
  seen->numbers = grown(seen->numbers, seen->count, sizeof(ino_t));
  seen->numbers[seen->count++] = status->st_ino;
  space.used_bytes += status->st_blocks * BLOCK;
}

bool is_over_bound(void) {
  uint64_t now = free_bytes(), taken = space.free_bytes > now ? space.free_bytes - now : 0;
  bool may_be_over = space.used_bytes + taken > settings.most_bytes;
  if (!may_be_over && ++space.checks % CHECKS_BETWEEN_WALKS) return false;
  space.free_bytes = now;
  space.used_bytes = 0;
  Inodes seen = {0};
  each_open_file(add_unnamed_file, &seen);
  free(seen.numbers);
  nftw(settings.folder, add_file, OPEN_FOLDERS, FTW_PHYS);
  return space.used_bytes > settings.most_bytes;
}
