// What the parts of the virtual GPU share. docs/virtual-gpu.md describes the whole.
//
// An exported function declares only the leading parameters that it reads, which the calling
// conventions of x86-64 and AArch64 allow. One definition then serves several CUDA releases.
#pragma once
#define _GNU_SOURCE
#include <driver_types.h>
#include <stdbool.h>
#include <stdint.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define ALIAS(name, original) extern __typeof__(original) name __attribute__((alias(#original)))
#define DOES_NOTHING(name) int name(void) { return 0; }

// cards.c: the cards, and what each process holds on them.
enum { MAX_HOLDERS = 4096, MAX_VISIBLE = 1024 };
typedef struct { int32_t pid; int16_t card, has_nccl; uint64_t bytes; } Holder;
typedef struct {  // machine.py writes the first two lines, and reads the peaks
  char name[96];
  uint64_t total_bytes, context_bytes, bandwidth, count, capability, multiprocessors, threads, serial, integrated, nccl_bytes;
  uint64_t holders_in_use, unlimited;
  Holder holders[MAX_HOLDERS];
  struct { uint64_t total, without_contexts; } peaks[];
} Machine;
INTERNAL Machine *machine(void);
INTERNAL int visible_count(void);
INTERNAL int card_of(int device);
INTERNAL void uuid_of(int card, unsigned char bytes[16]);
INTERNAL void uuid_text(int card, char text[41]);
INTERNAL bool has_context(int device);
INTERNAL bool take_memory(int device, uint64_t bytes);
INTERNAL bool take_nccl_memory(int device);
INTERNAL void return_memory(int device, uint64_t bytes);
INTERNAL uint64_t card_usage(int card, Holder *holders, unsigned *count);

// findings.c: what a run did that a real card would have done otherwise.
INTERNAL void report(const char *kind, const char *text);
INTERNAL int lacks(const char *function, int error);
INTERNAL const char *last_lacking(void);

// device.c
INTERNAL extern __thread int current_device;
INTERNAL int fail(int error);
INTERNAL int ready(void);
INTERNAL int new_handle(void **handle);
int cudaSetDevice(int device);
int cudaGetDevice(int *device);
int cudaGetDeviceCount(int *count);
int cudaDeviceGetAttribute(int *value, int attribute, int device);
const char *cudaGetErrorString(int error);

// memory.c
INTERNAL bool on_device(const void *address);
int cudaMalloc(void **address, size_t bytes);
int cudaFree(void *address);
int cudaMemcpy(void *to, const void *from, size_t bytes);

// values.c: which bytes hold what a card would hold. runtime.py explains the states.
enum State { UNKNOWN, UNWRITTEN, ALL_FALSE, ALL_TRUE, ASSUMED, INEXACT, REAL };
enum { MAX_VALUE_BYTES = 8 << 20 };
typedef struct { int64_t in_operator, count_to_read; } Thread;
INTERNAL extern __thread Thread thread;
int fitcheck_state(const void *start, size_t bytes);
void fitcheck_mark(const void *start, size_t bytes, int state);
INTERNAL void kernel_launched(void **arguments);
INTERNAL bool library_writes(const void *address);

// messages.c: what ranks send to each other.
enum { MAX_FAILURE = 256 };
typedef struct { uint64_t group, number; int from, to, world_from, world_to; } Route;
typedef struct { char call[24]; uint64_t bytes; int64_t state; char content[]; } Message;
INTERNAL uint64_t hashed(uint64_t key, uint64_t number);
INTERNAL void announce_rank(uint64_t group, int rank);
INTERNAL bool post_message(Route route, const char *call, const void *start, size_t bytes);
INTERNAL Message *take_message(Route route, const char *call, char failure[MAX_FAILURE]);

// reduce.c
enum Operation { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };  // ncclRedOp_t
INTERNAL size_t type_bytes(unsigned type);
INTERNAL double read_number(const void *at, int type);
INTERNAL bool reduce(char *result, size_t bytes, int type, int operation, double factor, Message **parts, int count);
