// Counts the bytes of torch's CPU tensors, and of the files that it maps, with no dispatch mode.
//
// torch's libraries call these functions through their tables of linked addresses, so an entry
// can be pointed at a function that counts and then calls the original.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BUCKETS = 1 << 16 };
typedef struct Block {
  struct Block *next;
  void *address;
  size_t bytes;
} Block;

static Block *blocks[BUCKETS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *(*allocate)(size_t);
static void (*release)(void *);
int64_t live_bytes, peak_bytes;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static Block **bucket(void *address) {
  return &blocks[(uintptr_t)address * 0x9E3779B97F4A7C15u >> 48];
}

static void forget(void *address) {
  lock();
  Block **link = bucket(address);
  while (*link && (*link)->address != address) link = &(*link)->next;
  Block *block = *link;
  if (block) {
    *link = block->next;
    live_bytes -= block->bytes;
  }
  unlock();
  free(block);
}

static void *remember(void *address, size_t bytes) {
  Block *block = address ? malloc(sizeof *block) : NULL;
  if (!block) return address;
  forget(address);  // in case it was freed by a way that is not counted
  lock();
  *block = (Block){*bucket(address), address, bytes};
  *bucket(address) = block;
  live_bytes += bytes;
  if (live_bytes > peak_bytes) peak_bytes = live_bytes;
  unlock();
  return address;
}

// c10::alloc_cpu and c10::free_cpu. The first throws when RAM runs out, so nothing is locked then.
static void *counting_allocate(size_t bytes) { return remember(allocate(bytes), bytes); }
static void counting_release(void *address) {
  forget(address);
  release(address);
}

// at::MapAllocator, behind safetensors, torch.load(mmap=True) and shared memory.
static void *counting_map(void *hint, size_t bytes, int protection, int flags, int file,
                          off_t offset) {
  void *address = mmap(hint, bytes, protection, flags, file, offset);
  return address == MAP_FAILED || file < 0 ? address : remember(address, bytes);
}

static int counting_unmap(void *address, size_t bytes) {
  forget(address);
  return munmap(address, bytes);
}

// Points a library's entries for a function at another, and returns how many there were.
static int redirect(void *library, const char *name, void *replacement) {
  struct link_map *map;
  uintptr_t tags[DT_NUM] = {0}, page = sysconf(_SC_PAGESIZE);
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) return 0;
  for (Elf64_Dyn *entry = map->l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  Elf64_Rela *links = (void *)tags[DT_JMPREL];
  Elf64_Sym *symbols = (void *)tags[DT_SYMTAB];
  int count = 0;
  for (size_t i = 0; i < tags[DT_PLTRELSZ] / sizeof *links; i++) {
    if (strcmp((char *)tags[DT_STRTAB] + symbols[ELF64_R_SYM(links[i].r_info)].st_name, name))
      continue;
    void **entry = (void **)(map->l_addr + links[i].r_offset);
    if (!mprotect((void *)((uintptr_t)entry & -page), page, PROT_READ | PROT_WRITE)) {
      *entry = replacement;
      count++;
    }
  }
  return count;
}

// Starts counting for good, and returns whether this build of torch allows it.
int start_counting(void) {
  static const char ALLOCATE[] = "_ZN3c109alloc_cpuEm", RELEASE[] = "_ZN3c108free_cpuEPv";
  void *c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD),
       *aten = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (allocate) return 1;
  release = c10 ? dlsym(c10, RELEASE) : NULL;
  if (!release || !redirect(c10, RELEASE, counting_release)) return 0;
  pthread_atfork(lock, unlock, unlock);
  allocate = dlsym(c10, ALLOCATE);
  if (redirect(aten, "munmap", counting_unmap)) {
    redirect(aten, "mmap", counting_map);
    redirect(aten, "mmap64", counting_map);
  }
  if (!redirect(c10, ALLOCATE, counting_allocate)) allocate = NULL;
  return allocate != NULL;
}
