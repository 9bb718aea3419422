// Sends every look-up of the driver to this library, so that a real card is never reached.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "findings.h"

__attribute__((noinline)) static const char *own_path(void) {
  Dl_info self;
  dladdr((void *)own_path, &self);
  return self.dli_fname;
}

// Preloading catches the driver's bare name. This catches a full path, and NVML.
//
// The C library resolves $ORIGIN and RUNPATH from the return address, so the call to it has to
// be a tail call. build.py compiles with the optimisation that makes it one.
void *dlopen(const char *path, int flags) {
  static void *(*system_dlopen)(const char *, int);
  if (!system_dlopen) system_dlopen = dlsym(RTLD_NEXT, "dlopen");
  const char *slash = path ? strrchr(path, '/') : NULL, *name = slash ? slash + 1 : path ?: "";
  bool driver = !strncmp(name, "libcuda.so", 10) || !strncmp(name, "libnvidia-ml.so", 15);
  return system_dlopen(driver ? own_path() : path, flags);
}

static int look_up(const char *name, void **function, int *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
  return look_up(name, function, status);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *status) {
  return look_up(name, function, status);
}
ALIAS(cudaGetDriverEntryPointByVersion, cuGetProcAddress_v2);

int cuGetProcAddress(const char *name, void **function) { return look_up(name, function, NULL); }

// NVIDIA's own runtime starts with this. It is reached only where preloading cannot replace it.
int cuGetExportTable(void) {
  static __thread char text[160];
  Dl_info caller;
  const char *path = dladdr(__builtin_return_address(0), &caller) ? caller.dli_fname : "a library";
  // NVRTC still compiles, and torch's profiler goes on without CUPTI. Both allocate the same.
  if (!strncmp(basename(path), "libnvrtc", 8)) return cudaErrorNotSupported;
  if (!strncmp(basename(path), "libcupti", 8)) {
    report("timed", "profiler");
    return cudaErrorNotSupported;
  }
  snprintf(text, sizeof text,
           "the driver's private interface, which the CUDA runtime inside %.80s needs",
           basename(path));
  return lacks(text, cudaErrorNotSupported);
}
