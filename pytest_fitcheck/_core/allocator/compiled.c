// caching.py with the allocator's default settings, for speed. A property test holds the two equal.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_BLOCK = 512, MIB = 1 << 20, SMALL_BUFFER = 2 * MIB, LARGE_BUFFER = 20 * MIB };

typedef struct Block {
  int64_t address, size;
  struct Block *previous, *next;
  int pool, is_free;
} Block;
typedef struct {
  Block **blocks;
  size_t count, room;
} Pool;  // its free blocks, by size and address

static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// Returns the index of the first block that is not less than a size and an address.
static size_t find(Pool *pool, int64_t size, int64_t address) {
  size_t low = 0, high = pool->count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    Block *block = pool->blocks[middle];
    if (block->size < size || (block->size == size && block->address < address))
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void add(Pool *pool, Block *block) {
  size_t at = find(pool, block->size, block->address);
  if (pool->count == pool->room) {
    pool->room = 2 * pool->room + 64;
    pool->blocks = realloc(pool->blocks, pool->room * sizeof block);
    if (!pool->blocks) abort();
  }
  memmove(pool->blocks + at + 1, pool->blocks + at, (pool->count++ - at) * sizeof block);
  pool->blocks[at] = block;
  block->is_free = 1;
}

static Block *take(Pool *pool, size_t at) {
  Block *block = pool->blocks[at];
  memmove(pool->blocks + at, pool->blocks + at + 1, (--pool->count - at) * sizeof block);
  block->is_free = 0;
  return block;
}

static void absorb_next(Block *block) {
  block->size += block->next->size;
  block->next = block->next->next;
  if (block->next) block->next->previous = block;
}

static void release(Pool *pool, Block *block) {
  Block *before = block->previous, *after = block->next;
  if (after && after->is_free) {
    take(pool, find(pool, after->size, after->address));
    absorb_next(block);
  }
  if (before && before->is_free) {
    block = take(pool, find(pool, before->size, before->address));
    absorb_next(block);
  }
  add(pool, block);
}

// Gives back the segments that are wholly free, and returns their bytes.
static int64_t empty_cache(Pool *pools, int count) {
  int64_t bytes = 0;
  for (Pool *pool = pools; pool < pools + count; pool++) {
    size_t kept = 0;
    for (size_t i = 0; i < pool->count; i++) {
      Block *block = pool->blocks[i];
      if (block->previous || block->next)
        pool->blocks[kept++] = block;
      else
        bytes += block->size;
    }
    pool->count = kept;
  }
  return bytes;
}

// Each event is the number of an allocation, whose request is negative for empty_cache.
// Fills the last three arrays, and returns whether the limit had to be raised.
int replay(int64_t event_count, const int64_t *events, int64_t count, const int64_t *requests,
           int64_t stream_count, const int64_t *streams, int64_t limit, int64_t oldest_first,
           int64_t *allocated_after, int64_t *reserved_after, int64_t *block_sizes) {
  Block *all = calloc(2 * event_count + 1, sizeof *all), *fresh = all,
        **live = calloc(count + 1, sizeof *live);
  Pool *pools = calloc(2 * stream_count + 1, sizeof *pools);
  int64_t allocated = 0, reserved = 0, edge = 0;
  int overflowed = 0;
  if (!all || !live || !pools) abort();
  for (int64_t i = 0; i < event_count; i++) {
    int64_t number = events[i];
    Block *block = live[number];
    if (block) {
      allocated -= block->size;
      release(pools + block->pool, block);
      live[number] = NULL;
    } else if (requests[number] < 0) {
      reserved -= empty_cache(pools, 2 * stream_count);
    } else if (requests[number]) {
      int64_t size = round_up(requests[number], MIN_BLOCK);
      int small = size <= MIB, index = 2 * streams[number] + small;
      size_t at = find(pools + index, size, INT64_MIN);
      if (at < pools[index].count) {
        block = take(pools + index, at);
      } else {
        int64_t growth = small             ? SMALL_BUFFER
                         : size < 10 * MIB ? LARGE_BUFFER
                                           : round_up(size, 2 * MIB);
        if (reserved + growth > limit) reserved -= empty_cache(pools, 2 * stream_count);
        reserved += growth;
        if (reserved > limit) {
          overflowed = 1;
          limit = reserved;
        }
        edge += oldest_first ? growth : -growth;
        block = fresh++;
        *block =
            (Block){.address = oldest_first ? edge - growth : edge, .size = growth, .pool = index};
      }
      if (small ? block->size - size >= MIN_BLOCK : block->size - size > MIB) {
        *fresh = (Block){block->address + size, block->size - size, block, block->next, index, 0};
        if (block->next) block->next->previous = fresh;
        block->next = fresh;
        block->size = size;
        add(pools + index, fresh++);
      }
      live[number] = block;
      block_sizes[number] = block->size;
      allocated += block->size;
    }
    allocated_after[i] = allocated;
    reserved_after[i] = reserved;
  }
  for (int i = 0; i < 2 * stream_count; i++) free(pools[i].blocks);
  free(pools);
  free(live);
  free(all);
  return overflowed;
}
