// What the supervisor shares with preloaded/shortcut.c, which spares most reads their stop.
#pragma once
#include <stdint.h>

#define SHORTCUT_VARIABLE "FITCHECK_SANDBOX_CHANGES"  // the path of a file that holds one Changes

// The filter lets a read through if its descriptor has this in its high half, which Linux ignores.
#define SHORTCUT_TAG 0x46495443u

enum { INODE_SLOTS = 1 << 18 };

typedef struct {
  uint32_t diversions;           // real folders and links through which paths now lead elsewhere
  uint32_t inodes[INODE_SLOTS];  // files that have a counterpart or are one, by number
} Changes;
