// Logging the facts of the card that torch's C++ reads between kernels, as to choose an attention.
//
// card_reads.py has the facts. torch keeps a card's properties itself, so its getters are replaced.
#include "facts.h"

#include <dlfcn.h>
#include <string.h>

#include "findings.h"
#include "values.h"

// dladdr takes milliseconds in a library as large as torch's, so its answers are kept.
static bool is_called_by(const void *address, const char *library) {
  static __thread struct {
    const void *address;
    const char *path;
  } known[61];
  __auto_type entry = known + (uintptr_t)address % 61;
  Dl_info caller;
  if (entry->address != address) entry->path = dladdr(address, &caller) ? caller.dli_fname : "";
  entry->address = address;
  return strstr(entry->path, library);
}

// Logs a fact that a library asks CUDA for. An operator has said what its own kernel uses.
void asked(const char *fact) {
  if (!thread.in_operator) report("asked", fact);
}

// torch asks once, for all its later uses, which are logged by themselves.
void asked_unless_by_torch(const char *fact, const void *caller) {
  if (!is_called_by(caller, "/libtorch") && !is_called_by(caller, "/libc10")) asked(fact);
}

static void *torchs_own(const char *symbol) {
  return dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), symbol);
}

#define CURRENT "_ZN2at4cuda26getCurrentDevicePropertiesEv"
#define BY_INDEX "_ZN2at4cuda19getDevicePropertiesEa"
void *current_properties(void) __asm__(CURRENT);
void *properties_by_index(signed char index) __asm__(BY_INDEX);

void *current_properties(void) {
  static void *(*own)(void);
  if (!own) own = torchs_own(CURRENT);
  if (!thread.in_operator) report("used", "capability");
  return own();
}

// Python's bindings hand the properties to card_reads.py, which sees the attribute that is read.
void *properties_by_index(signed char index) {
  static void *(*own)(signed char);
  if (!own) own = torchs_own(BY_INDEX);
  if (!thread.in_operator && !is_called_by(__builtin_return_address(0), "/libtorch_python"))
    report("used", "capability");
  return own(index);
}
