// Logging the facts of the card that torch's C++ reads between kernels, as to choose an attention.
//
// card_reads.py has the facts. torch keeps a card's properties itself, so its getters are replaced.
#include "facts.h"

#include <dlfcn.h>
#include <string.h>

#include "findings.h"
#include "values.h"

typedef struct {
  double value;
  bool is_given;
} OptionalDouble;
typedef struct {
  bool has_read;
  int64_t backend;
} Choice;

static __thread Choice *choice;

// dladdr takes milliseconds in a library as large as torch's, so its answers are kept.
static bool is_called_by(const void *address, const char *library_or_function) {
  static __thread struct {
    const void *address;
    Dl_info caller;
  } known[61];
  __auto_type entry = known + (uintptr_t)address % 61;
  if (entry->address != address && !dladdr(address, &entry->caller)) entry->caller = (Dl_info){0};
  entry->address = address;
  return strstr(entry->caller.dli_fname ?: "", library_or_function) ||
         strstr(entry->caller.dli_sname ?: "", library_or_function);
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
#define CHOOSE \
  "_ZN2at6native22_fused_sdp_choice_cudaERKNS_6TensorES3_S3_RKSt8optionalIS1_EdbS4_IdEb"
int64_t choose_attention(void *, void *, void *, void *, double, bool, OptionalDouble,
                         bool) __asm__(CHOOSE);
void *current_properties(void) __asm__(CURRENT);
void *properties_by_index(signed char index) __asm__(BY_INDEX);

static void read_by(const void *caller) {
  if (choice)
    choice->has_read = true;
  else if (!thread.in_operator)
    report("used", is_called_by(caller, "BFloat16Conv") ? "family" : "capability");
}

void *current_properties(void) {
  static void *(*own)(void);
  if (!own) own = torchs_own(CURRENT);
  read_by(__builtin_return_address(0));
  return own();
}

static void end_choice(Choice *ended) {
  enum { FLASH = 1, EFFICIENT = 2 };  // at::SDPBackend
  choice = NULL;
  if (ended->has_read && ended->backend != FLASH && ended->backend != EFFICIENT)
    report("used", "capability");
}

// Chooses the kernel of an attention, or throws. What a fused one depends on, card_reads.py tells.
int64_t choose_attention(void *query, void *key, void *value, void *mask, double dropout,
                         bool is_causal, OptionalDouble scale, bool is_grouped) {
  static __typeof__(choose_attention) *own;
  if (!own) own = torchs_own(CHOOSE);
  __attribute__((cleanup(end_choice))) Choice made = {false, -1};
  choice = &made;
  return made.backend = own(query, key, value, mask, dropout, is_causal, scale, is_grouped);
}

// Python's bindings hand the properties to card_reads.py, which sees the attribute that is read.
void *properties_by_index(signed char index) {
  static void *(*own)(signed char);
  if (!own) own = torchs_own(BY_INDEX);
  const void *caller = __builtin_return_address(0);
  if (!thread.in_operator && !is_called_by(caller, "/libtorch_python")) read_by(caller);
  return own(index);
}
