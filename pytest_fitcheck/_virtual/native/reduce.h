// NCCL's reductions.
#pragma once
#include "common.h"
#include "messages.h"

enum Operation { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };  // ncclRedOp_t
INTERNAL size_t type_bytes(unsigned type);
INTERNAL double read_number(const void *at, int type);
INTERNAL bool reduce(char *result, size_t bytes, int type, int operation, double factor,
                     Message **parts, int count);
