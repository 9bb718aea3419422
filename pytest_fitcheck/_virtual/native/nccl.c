// NCCL's communicators and collectives. Small tensors with real values give real results.
//
// A call first posts what its rank sends, and then waits on the host for what it receives. Within
// ncclGroupStart and ncclGroupEnd, the waiting is left to the end.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "cards.h"
#include "device.h"
#include "findings.h"
#include "messages.h"
#include "reduce.h"
#include "values.h"

enum {
  SYSTEM_ERROR = 2,
  INVALID_ARGUMENT = 4,
  INVALID_USAGE = 5,
  REMOTE_ERROR = 6
};  // ncclResult_t
enum { COPY = -1, EVERY_RANK = -1, MAX_FACTORS = 64 };

typedef struct {
  uint64_t sent, received;
} Counts;
typedef struct {
  int world_rank;
  Counts collective, direct;
} Peer;
typedef struct {
  uint64_t id, splits;
  int ranks, rank;
  Peer peers[];
} Communicator;
typedef struct {
  uint64_t id;
  char rest[120];
} UniqueId;
typedef struct {
  Communicator *group;
  const char *call;
  int from, type, operation;
  char *to;
  size_t bytes;
  double factor;
} Receive;

static __thread struct {
  Receive *items;
  size_t count;
  int depth;
} pending;
static __thread double factors[MAX_FACTORS];
static __thread unsigned factors_made;
static char last_failure[MAX_FAILURE];
static const char DIRECT[] = "ncclRecv";

int ncclGetVersion(int *version) {
  *version = FITCHECK_NCCL_VERSION;
  return 0;
}
const char *ncclGetLastError(void) { return last_failure; }
const char *ncclGetErrorString(int error) {
  if (error == INVALID_USAGE && *last_failure) return "invalid usage";
  return error == REMOTE_ERROR ? last_failure
                               : cudaGetErrorString(error ? cudaErrorNotSupported : 0);
}

int ncclGetUniqueId(UniqueId *id) {
  memset(id, 0, sizeof *id);
  return getrandom(&id->id, sizeof id->id, 0) < 0 ? SYSTEM_ERROR : 0;
}

static int join(Communicator **made, uint64_t id, int ranks, int rank, int device) {
  if (rank < 0 || rank >= ranks) return INVALID_ARGUMENT;
  // As initTransportsRank in NCCL's init.cc.
  bool may_share = atoi(getenv("NCCL_MULTI_RANK_GPU_ENABLE") ?: "0");
  if (!claim_card(id, card_of(device)) && !may_share) {
    snprintf(last_failure, MAX_FAILURE,
             "Duplicate GPU detected : rank %d and another both on CUDA device %d", rank, device);
    return INVALID_USAGE;
  }
  if (ranks > 1 && !take_nccl_memory(device)) {
    snprintf(last_failure, MAX_FAILURE, "Cuda failure 2 'out of memory'");
    return 1;
  }
  *made = calloc(1, sizeof **made + ranks * sizeof(Peer));
  if (!*made) abort();
  **made = (Communicator){id, 0, ranks, rank};
  for (int other = 0; other < ranks; other++) (*made)->peers[other].world_rank = other;
  announce_rank(id, rank);
  return 0;
}

int ncclCommInitRank(Communicator **made, int ranks, UniqueId id, int rank) {
  return join(made, id.id, ranks, rank, current_device);
}
ALIAS(ncclCommInitRankConfig, ncclCommInitRank);

int ncclCommInitRankScalable(Communicator **made, int ranks, int rank, int count, UniqueId *ids) {
  return ncclCommInitRank(made, ranks, ids[0], rank);
}

int ncclCommInitAll(Communicator **made, int ranks, const int *devices) {
  UniqueId id;
  int error = ncclGetUniqueId(&id);
  for (int rank = 0; rank < ranks && !error; rank++)
    error = join(made + rank, id.id, ranks, rank, devices ? devices[rank] : rank);
  return error;
}

int ncclCommCount(Communicator *group, int *ranks) {
  *ranks = group->ranks;
  return 0;
}
int ncclCommUserRank(Communicator *group, int *rank) {
  *rank = group->rank;
  return 0;
}
int ncclCommGetAsyncError(Communicator *group, int *error) {
  *error = 0;
  return 0;
}
int ncclCommRegister(Communicator *group, void *buffer, size_t bytes, void **handle) {
  return new_handle(handle);
}
DOES_NOTHING(ncclCommDestroy);
DOES_NOTHING(ncclCommAbort);
DOES_NOTHING(ncclCommFinalize);
DOES_NOTHING(ncclCommDeregister);
DOES_NOTHING(ncclRedOpDestroy);

// FSDP divides its gradients with such a sum. An operation past AVERAGE stands for its factor.
int ncclRedOpCreatePreMulSum(int *operation, void *factor, int type) {
  unsigned slot = factors_made++ % MAX_FACTORS;
  factors[slot] = read_number(factor, type);
  *operation = AVERAGE + 1 + slot;
  return 0;
}

// Sends and receives between two ranks are numbered apart from the collectives.
static Route route(Communicator *group, const char *call, int from, int to, bool sending) {
  Peer *peer = group->peers + (sending ? to : from);
  Counts *counts = call == DIRECT ? &peer->direct : &peer->collective;
  uint64_t number = 2 * (sending ? counts->sent++ : counts->received++) + (call == DIRECT);
  return (Route){
      group->id, number, from, to, group->peers[from].world_rank, group->peers[to].world_rank};
}

// Sends the same bytes to one rank or to every rank, or with a `stride` the next part to each.
static int post(Communicator *group, const char *call, int to, const char *start, size_t bytes,
                size_t stride) {
  if (to >= group->ranks) return INVALID_ARGUMENT;
  for (int rank = to < 0 ? 0 : to; rank < (to < 0 ? group->ranks : to + 1); rank++)
    if (!post_message(route(group, call, group->rank, rank, true), call, start + rank * stride,
                      bytes))
      return SYSTEM_ERROR;
  return 0;
}

static Message *take(Communicator *group, const char *call, int from) {
  char failure[MAX_FAILURE];
  Message *message = take_message(route(group, call, from, group->rank, false), call, failure);
  if (!message) report("stuck", strcpy(last_failure, failure));
  return message;
}

static int state_of(Message *message, size_t bytes) {
  return message->bytes == bytes ? message->state : UNKNOWN;
}

static int complete(Receive wanted) {
  int first = wanted.from < 0 ? 0 : wanted.from, count = wanted.from < 0 ? wanted.group->ranks : 1,
      got = 0, state = REAL;
  Message *parts[count];
  while (got < count && (parts[got] = take(wanted.group, wanted.call, first + got))) got++;
  for (int i = 0; i < got; i++) {
    int own = state_of(parts[i], wanted.bytes);
    if (own < state) state = own;
    if (wanted.operation != COPY) continue;
    if (own) memcpy(wanted.to + i * wanted.bytes, parts[i]->content, wanted.bytes);
    fitcheck_mark(wanted.to + i * wanted.bytes, wanted.bytes, own);
  }
  if (wanted.operation != COPY) {
    bool computed =
        state && got == count &&
        reduce(wanted.to, wanted.bytes, wanted.type, wanted.operation, wanted.factor, parts, count);
    fitcheck_mark(wanted.to, wanted.bytes, computed ? state : UNKNOWN);
  }
  for (int i = 0; i < got; i++) free(parts[i]);
  return got < count ? REMOTE_ERROR : ready() != 0;
}

static int receive(Communicator *group, const char *call, int from, void *to, size_t bytes,
                   int type, int operation) {
  double factor = operation > AVERAGE ? factors[(operation - AVERAGE - 1) % MAX_FACTORS] : 1;
  Receive wanted = {group, call, from, type, operation, to, bytes, factor};
  if (from >= group->ranks) return INVALID_ARGUMENT;
  if (!pending.depth) return complete(wanted);
  pending.items = realloc(pending.items, (pending.count + 1) * sizeof wanted);
  if (!pending.items) abort();
  pending.items[pending.count++] = wanted;
  return 0;
}

int ncclGroupStart(void) {
  pending.depth++;
  return 0;
}

int ncclGroupEnd(void) {
  int error = 0;
  if (!pending.depth || --pending.depth) return 0;
  for (size_t i = 0; i < pending.count && !error; i++) error = complete(pending.items[i]);
  pending.count = 0;
  return error;
}

int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **made) {
  int wishes[parent->ranks][2], own[2] = {colour, key}, members[parent->ranks], count = 0, rank = 0;
  int error = post(parent, __func__, EVERY_RANK, (char *)own, sizeof own, 0);
  uint64_t id = hashed(hashed(~parent->id, parent->splits++), colour);
  for (int other = 0; other < parent->ranks && !error; other++) {
    Message *message = take(parent, __func__, other);
    if (!message) return REMOTE_ERROR;
    memcpy(wishes[other], message->content, sizeof own);
    free(message);
    if (wishes[other][0] != colour) continue;
    int at = count++;  // in the order of the keys, and then of the ranks
    for (; at && wishes[members[at - 1]][1] > wishes[other][1]; at--) members[at] = members[at - 1];
    members[at] = other;
  }
  if (error || colour < 0) {
    *made = NULL;
    return error;
  }
  while (members[rank] != parent->rank) rank++;
  error = join(made, id, count, rank, current_device);
  for (int i = 0; i < count && !error; i++)
    (*made)->peers[i].world_rank = parent->peers[members[i]].world_rank;
  return error;
}

#define BYTES (count * type_bytes(type))

int ncclAllReduce(void *own, void *result, size_t count, int type, int operation,
                  Communicator *group) {
  return post(group, __func__, EVERY_RANK, own, BYTES, 0)
             ?: receive(group, __func__, EVERY_RANK, result, BYTES, type, operation);
}

int ncclReduceScatter(void *own, void *result, size_t count, int type, int operation,
                      Communicator *group) {
  return post(group, __func__, EVERY_RANK, own, BYTES, BYTES)
             ?: receive(group, __func__, EVERY_RANK, result, BYTES, type, operation);
}

int ncclReduce(void *own, void *result, size_t count, int type, int operation, int root,
               Communicator *group) {
  int error = post(group, __func__, root, own, BYTES, 0);
  return error || group->rank != root
             ? error
             : receive(group, __func__, EVERY_RANK, result, BYTES, type, operation);
}

int ncclBroadcast(void *own, void *result, size_t count, int type, int root, Communicator *group) {
  int error = group->rank == root ? post(group, __func__, EVERY_RANK, own, BYTES, 0) : 0;
  return error ?: receive(group, __func__, root, result, BYTES, type, COPY);
}

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *group) {
  return ncclBroadcast(buffer, buffer, count, type, root, group);
}

int ncclAllGather(void *own, void *result, size_t count, int type, Communicator *group) {
  return post(group, __func__, EVERY_RANK, own, BYTES, 0)
             ?: receive(group, __func__, EVERY_RANK, result, BYTES, type, COPY);
}

int ncclAlltoAll(void *own, void *result, size_t count, int type, Communicator *group) {
  return post(group, __func__, EVERY_RANK, own, BYTES, BYTES)
             ?: receive(group, __func__, EVERY_RANK, result, BYTES, type, COPY);
}

int ncclGather(void *own, void *result, size_t count, int type, int root, Communicator *group) {
  int error = post(group, __func__, root, own, BYTES, 0);
  return error || group->rank != root
             ? error
             : receive(group, __func__, EVERY_RANK, result, BYTES, type, COPY);
}

int ncclScatter(void *own, void *result, size_t count, int type, int root, Communicator *group) {
  int error = group->rank == root ? post(group, __func__, EVERY_RANK, own, BYTES, BYTES) : 0;
  return error ?: receive(group, __func__, root, result, BYTES, type, COPY);
}

int ncclSend(void *own, size_t count, int type, int to, Communicator *group) {
  return post(group, DIRECT, to, own, BYTES, 0);
}
int ncclRecv(void *result, size_t count, int type, int from, Communicator *group) {
  return receive(group, DIRECT, from, result, BYTES, type, COPY);
}
