// What all parts of the virtual GPU use. docs/virtual-gpu.md describes the whole.
//
// An exported function declares only the leading parameters up to the last that it reads, which the
// calling conventions of x86-64 and AArch64 allow. One definition then serves several CUDA
// releases.
#pragma once
#include <driver_types.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// NVIDIA's interfaces fix the parameters, and a stand-in needs few of them.
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define INTERNAL __attribute__((visibility("hidden")))
#define ALIAS(name, original) extern __typeof__(original) name __attribute__((alias(#original)))
#define DOES_NOTHING(name)     \
  int name(void) { return 0; } \
  extern int name(void)
