// What ranks send to each other.
#pragma once
#include "common.h"

enum { MAX_FAILURE = 256 };
typedef struct {
  uint64_t group, number;
  int from, to, world_from, world_to;
} Route;
typedef struct {
  char call[24];
  uint64_t bytes;
  int64_t state;
  char content[];
} Message;
INTERNAL uint64_t hashed(uint64_t key, uint64_t number);
INTERNAL bool claim_card(uint64_t group, int card);
INTERNAL void announce_rank(uint64_t group, int rank);
INTERNAL bool post_message(Route route, const char *call, const void *start, size_t bytes);
INTERNAL Message *take_message(Route route, const char *call, char failure[MAX_FAILURE]);
