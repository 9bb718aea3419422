// The addresses that stand for the cards' memory.
#pragma once
#include "common.h"

enum { PAGE = 2 << 20 };  // the driver's granularity
typedef struct {
  char *start;
  size_t bytes;
} Arena;
INTERNAL Arena reserved_arena(void);
INTERNAL bool on_device(const void *address);
