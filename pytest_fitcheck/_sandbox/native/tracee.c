// The registers and the memory of a thread that is stopped at a system call.
#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include "sandbox.h"

typedef struct user_regs_struct Registers;

#if defined(__x86_64__)
#define ARGUMENTS(r) {&(r).rdi, &(r).rsi, &(r).rdx, &(r).r10, &(r).r8, &(r).r9}
#define NUMBER(r) (r).orig_rax
#define RESULT(r) (r).rax
#define STACK(r) (r).rsp
#define REPEAT(r) ((r).rip -= 2, (r).rax = (r).orig_rax)  // back over the instruction
#elif defined(__aarch64__)
#define ARGUMENTS(r) \
  {(r).regs, (r).regs + 1, (r).regs + 2, (r).regs + 3, (r).regs + 4, (r).regs + 5}
#define NUMBER(r) (r).regs[8]
#define RESULT(r) (r).regs[0]
#define STACK(r) (r).sp
#define REPEAT(r) ((r).pc -= 4)
#else
#error the sandbox needs x86-64 or AArch64
#endif

enum {
  RED_ZONE = 128,  // a function may use this much below its stack pointer
  PAGE = 4096,
  NO_CALL = -1,  // the kernel skips a call with this number
};

static bool transfer(int request, pid_t thread, Registers *registers) {
  struct iovec buffer = {registers, sizeof *registers};
  return !ptrace(request, thread, NT_PRSTATUS, &buffer);
}

static void set_arguments(Registers *registers, const Call *call) {
  unsigned long long *arguments[] = ARGUMENTS(*registers);
  for (size_t i = 0; i < COUNT(arguments); i++) *arguments[i] = call->args[i];
  NUMBER(*registers) = call->number;
}

// Returns false if the thread has been killed.
bool read_call(pid_t thread, Call *call) {
  Registers registers;
  if (!transfer(PTRACE_GETREGSET, thread, &registers)) return false;
  *call = (Call){.thread = thread, .number = NUMBER(registers)};
  call->stack = STACK(registers) - RED_ZONE;
  unsigned long long *arguments[] = ARGUMENTS(registers);
  for (size_t i = 0; i < COUNT(arguments); i++) call->args[i] = *arguments[i];
  return true;
}

// Has the thread make a changed call, or take its answer.
void write_call(const Call *call) {
  Registers registers;
  if (!transfer(PTRACE_GETREGSET, call->thread, &registers)) return;
  int number = call->answered ? NO_CALL : call->number;
  if (call->answered) {
    RESULT(registers) = call->result;
  } else {
    set_arguments(&registers, call);
  }
#if defined(__x86_64__)
  NUMBER(registers) = number;
#else
  ptrace(PTRACE_SETREGSET, call->thread, NT_ARM_SYSTEM_CALL,
         &(struct iovec){&number, sizeof number});
#endif
  transfer(PTRACE_SETREGSET, call->thread, &registers);
}

// Returns a changed call's result, and puts the arguments back: compiled code expects them to last.
long restore_call(const Call *original, const Call *changed) {
  Registers registers;
  if (!transfer(PTRACE_GETREGSET, original->thread, &registers)) return -ESRCH;
  long result = RESULT(registers);
  set_arguments(&registers, original);
  if (changed->repeats) {
    REPEAT(registers);
  } else {
    RESULT(registers) = changed->overrides && result >= 0 ? changed->result : result;
  }
  transfer(PTRACE_SETREGSET, original->thread, &registers);
  return result;
}

void answer(Call *call, long result) {
  call->answered = true;
  call->result = result;
}

int read_memory(const Call *call, unsigned long address, void *bytes, size_t size) {
  struct iovec here = {bytes, size}, there = {(void *)address, size};
  return process_vm_readv(call->thread, &here, 1, &there, 1, 0) == (ssize_t)size ? 0 : -EFAULT;
}

int write_memory(const Call *call, unsigned long address, const void *bytes, size_t size) {
  struct iovec here = {(void *)bytes, size}, there = {(void *)address, size};
  if (process_vm_writev(call->thread, &here, 1, &there, 1, 0) == (ssize_t)size) return 0;
  // Only a write through this file makes the main thread's stack grow.
  Path path;
  format(path, "/proc/%d/mem", call->thread);
  int memory = open(path, O_WRONLY | O_CLOEXEC);
  if (memory < 0) return -EFAULT;
  ssize_t written = pwrite(memory, bytes, size, address);
  close(memory);
  return written == (ssize_t)size ? 0 : -EFAULT;
}

// Reads a string a page at a time, since the page after its end may not be mapped.
int read_text(const Call *call, unsigned long address, Path text) {
  for (size_t done = 0; done < PATH_MAX;) {
    size_t size = PAGE - (address + done) % PAGE;
    if (size > PATH_MAX - done) size = PATH_MAX - done;
    if (read_memory(call, address + done, text + done, size)) return -EFAULT;
    if (memchr(text + done, 0, size)) return 0;
    done += size;
  }
  return -ENAMETOOLONG;
}

// Copies bytes below the thread's stack, and returns their address. If that fails, so does the
// call.
unsigned long push(Call *call, const void *bytes, size_t size) {
  call->stack = (call->stack - size) & ~15UL;
  if (write_memory(call, call->stack, bytes, size)) answer(call, -EFAULT);
  return call->stack;
}

unsigned long push_text(Call *call, const char *text) { return push(call, text, strlen(text) + 1); }
