// NCCL's reductions, for the small tensors whose values are real.
#include "reduce.h"

#include <string.h>

#include "messages.h"

enum Type {
  INT8,
  UINT8,
  INT32,
  UINT32,
  INT64,
  UINT64,
  HALF,
  FLOAT,
  DOUBLE,
  BFLOAT16
};  // ncclDataType_t

size_t type_bytes(unsigned type) {
  static const char sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type < sizeof sizes ? sizes[type] : 1;
}

static float from_bits(uint32_t bits) {
  return ((union {
           uint32_t bits;
           float value;
         }){bits})
      .value;
}
static uint32_t to_bits(float value) {
  return ((union {
           float value;
           uint32_t bits;
         }){value})
      .bits;
}

// Drops the low bits of a number, rounding to the nearest and a tie to even.
static uint32_t rounded(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// Half precision's exponent is float's less 112, so a multiplication converts its small numbers
// too.
static float from_half(uint32_t bits) {
  uint32_t size = (bits & 0x7fff) << 13;
  float value = size >= 0x7c00 << 13 ? from_bits(size | 0x7f800000) : from_bits(size) * 0x1p112f;
  return bits >> 15 ? -value : value;
}

static uint16_t to_half(float value) {
  uint32_t size = rounded(to_bits(__builtin_fabsf(value) * 0x1p-112f), 13);
  if (size > 0x7c00 || __builtin_isinf(value)) size = 0x7c00;
  return value != value ? 0x7e00 : size | (to_bits(value) >> 16 & 0x8000);
}

double read_number(const void *at, int type) {
  if (type == HALF) return from_half(*(const uint16_t *)at);
  if (type == BFLOAT16) return from_bits((uint32_t)*(const uint16_t *)at << 16);
  return type == FLOAT ? *(const float *)at : *(const double *)at;
}

static void write_number(void *at, int type, double value) {
  if (type == HALF)
    *(uint16_t *)at = to_half(value);
  else if (type == BFLOAT16)
    *(uint16_t *)at = value != value ? 0x7fc0 : rounded(to_bits(value), 16);
  else if (type == FLOAT)
    *(float *)at = value;
  else
    *(double *)at = value;
}

static __int128 read_integer(const void *at, int type) {
  switch (type) {
    case INT8: return *(const int8_t *)at;
    case UINT8: return *(const uint8_t *)at;
    case INT32: return *(const int32_t *)at;
    case UINT32: return *(const uint32_t *)at;
    case INT64: return *(const int64_t *)at;
    default: return *(const uint64_t *)at;
  }
}

#define COMBINED(total, next, operation)                  \
  (operation == PRODUCT   ? total * next                  \
   : operation == MAXIMUM ? (next > total ? next : total) \
   : operation == MINIMUM ? (next < total ? next : total) \
                          : total + next)

// Writes the reduction of every rank's message, in the order of the ranks. Returns false for fp8.
bool reduce(char *result, size_t bytes, int type, int operation, double factor, Message **parts,
            int count) {
  size_t size = type_bytes(type);
  if (type > BFLOAT16) return false;
  for (size_t at = 0; at < bytes; at += size) {
    if (type < HALF) {
      __int128 total = read_integer(parts[0]->content + at, type);
      for (int rank = 1; rank < count; rank++) {
        __int128 next = read_integer(parts[rank]->content + at, type);
        total = operation == PRODUCT ? (uint64_t)total * (uint64_t)next
                                     : COMBINED(total, next, operation);
      }
      if (operation == AVERAGE) total /= count;
      memcpy(result + at, &total, size);
    } else {
      double total = read_number(parts[0]->content + at, type);
      for (int rank = 1; rank < count; rank++) {
        double next = read_number(parts[rank]->content + at, type);
        total = COMBINED(total, next, operation);
      }
      write_number(result + at, type, operation == AVERAGE ? total / count : total * factor);
    }
  }
  return true;
}
