// Communicators that move nothing between ranks. What a rank would receive is unknown.
#include "virtual_gpu.h"
#include <stdlib.h>
#include <string.h>

typedef struct { int ranks, rank; } Communicator;
typedef struct { char bytes[128]; } UniqueId;

int ncclGetVersion(int *version) { return *version = FITCHECK_NCCL_VERSION, 0; }
int ncclGetUniqueId(UniqueId *id) { return memset(id, 0, sizeof *id), 0; }
const char *ncclGetErrorString(int error) { return cudaGetErrorString(error ? cudaErrorNotSupported : 0); }
const char *ncclGetLastError(void) { return ""; }

int ncclCommInitRankScalable(Communicator **made, int ranks, int rank) {
  report("uncounted", "NCCL's buffers");
  if (!(*made = malloc(sizeof **made))) abort();
  **made = (Communicator){ranks, rank};
  return 0;
}

int ncclCommInitRank(Communicator **made, int ranks, UniqueId id, int rank) { return ncclCommInitRankScalable(made, ranks, rank); }
ALIAS(ncclCommInitRankConfig, ncclCommInitRank);

int ncclCommInitAll(Communicator **made, int ranks) {
  for (int rank = 0; rank < ranks; rank++) ncclCommInitRankScalable(made + rank, ranks, rank);
  return 0;
}

// torch gives each member its new rank as the key. The group's size would take a meeting of the
// ranks, so the parent's stands in: too much of a result is then unknown, never too little.
int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **made) {
  if (colour < 0) return *made = NULL, 0;
  return ncclCommInitRankScalable(made, parent->ranks, key);
}

int ncclCommCount(Communicator *group, int *ranks) { return *ranks = group->ranks, 0; }
int ncclCommUserRank(Communicator *group, int *rank) { return *rank = group->rank, 0; }
int ncclCommGetAsyncError(Communicator *group, int *error) { return *error = 0, 0; }
int ncclCommRegister(Communicator *group, void *buffer, size_t bytes, void **handle) { return new_handle(handle); }
int ncclRedOpCreatePreMulSum(int *operation) { return *operation = 0, 0; }
DOES_NOTHING(ncclCommDestroy) DOES_NOTHING(ncclCommAbort) DOES_NOTHING(ncclCommFinalize) DOES_NOTHING(ncclCommDeregister)
DOES_NOTHING(ncclGroupStart) DOES_NOTHING(ncclGroupEnd) DOES_NOTHING(ncclRedOpDestroy) DOES_NOTHING(ncclSend)

static size_t bytes_of(size_t count, unsigned type) {  // by ncclDataType_t
  static const char sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return count * (type < sizeof sizes ? sizes[type] : 1);
}

static int receive(const void *own, void *result, size_t bytes, bool needs_others) {
  if (!needs_others) return cudaMemcpy(result, own, bytes) != 0;
  fitcheck_mark(result, bytes, UNKNOWN);
  return ready() != 0;
}

int ncclAllReduce(void *own, void *result, size_t count, int type, int operation, Communicator *group) {
  return receive(own, result, bytes_of(count, type), group->ranks > 1);
}
ALIAS(ncclReduceScatter, ncclAllReduce);

int ncclReduce(void *own, void *result, size_t count, int type, int operation, int root, Communicator *group) {
  return group->rank == root ? ncclAllReduce(own, result, count, type, operation, group) : 0;
}

int ncclBroadcast(void *own, void *result, size_t count, int type, int root, Communicator *group) {
  return receive(own, result, bytes_of(count, type), group->rank != root);
}

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *group) {
  return ncclBroadcast(buffer, buffer, count, type, root, group);
}

int ncclAllGather(void *own, void *result, size_t count, int type, Communicator *group) {
  return receive(own, result, bytes_of(count, type) * group->ranks, group->ranks > 1);
}
ALIAS(ncclAlltoAll, ncclAllGather);

int ncclGather(void *own, void *result, size_t count, int type, int root, Communicator *group) {
  return group->rank == root ? ncclAllGather(own, result, count, type, group) : 0;
}

int ncclRecv(void *result, size_t count, int type) { return receive(NULL, result, bytes_of(count, type), true); }
