// The one range of addresses that stands for the memory of all cards.
//
// One range makes addresses repeatable. They decide ties in torch's allocator.
#include "arena.h"

#include <sys/mman.h>

static Arena arena;

// Returns the range, which the first call reserves. The caller holds memory.c's lock.
Arena reserved_arena(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  for (size_t bytes = (size_t)16 << 40; !arena.start && bytes >= (size_t)64 << 30; bytes /= 2) {
    char *start = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) continue;
    madvise(start, bytes + PAGE, MADV_NOHUGEPAGE);
    madvise(start, bytes + PAGE, MADV_DONTDUMP);
    arena.start = start + -(uintptr_t)start % PAGE;
    arena.bytes = bytes;
  }
  return arena;
}

bool on_device(const void *address) {
  return (uintptr_t)address - (uintptr_t)arena.start < arena.bytes;
}
