// The runtime's installed headers include this file, which only the CUDA toolkit ships.
// They need it for a few attributes, of which alignment alone matters on a host.
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
