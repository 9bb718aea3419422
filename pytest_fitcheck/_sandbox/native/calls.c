// Which system calls are stopped, who handles each, and which are not to be had at all.
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#include "sandbox.h"
#include "shortcut.h"

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

enum {
  FACCESSAT2 = 439,  // older headers lack these numbers, which all architectures share
  FIRST_UNKNOWN = 452,
  MAP_SHADOW_STACK = 453,
  FUTEX_REQUEUE = 456,
};

#define PATH(position, follow) {NONE, position, NONE, follow}
#define AT(flags, follow) {0, 1, flags, follow}
#define LOW(position) ((position) * sizeof(uint64_t))
#define HIGH(position) (LOW(position) + sizeof(uint32_t))
#define DESCRIPTOR {0, NONE, NONE, true}

// The most frequent come first, since both the filter and decide() search in order.
static const struct {
  int number;
  FileHandler *handle;
  Operand operand;
} FILE_CALLS[] = {
    {SYS_newfstatat, read_status, AT(3, true)},
    {SYS_openat, open_file, AT(2, true)},
    {SYS_fstat, read_status, DESCRIPTOR},
    {SYS_statx, read_status, AT(2, true)},
    {SYS_faccessat, read_attribute, AT(NONE, true)},
    {FACCESSAT2, read_attribute, AT(3, true)},
    {SYS_statfs, read_attribute, PATH(0, true)},
    {SYS_getxattr, read_attribute, PATH(0, true)},
    {SYS_lgetxattr, read_attribute, PATH(0, false)},
    {SYS_listxattr, read_attribute, PATH(0, true)},
    {SYS_llistxattr, read_attribute, PATH(0, false)},
    {SYS_readlinkat, read_link, AT(NONE, false)},
    {SYS_chdir, enter_folder, PATH(0, true)},
    {SYS_fchdir, enter_folder, DESCRIPTOR},
    {SYS_inotify_add_watch, watch_file, PATH(1, true)},
    {SYS_execve, execute, PATH(0, true)},
    {SYS_execveat, execute, AT(4, true)},
    {SYS_mkdirat, create_entry, AT(NONE, false)},
    {SYS_mknodat, create_entry, AT(NONE, false)},
    {SYS_symlinkat, create_entry, {1, 2, NONE, false}},
    {SYS_unlinkat, remove_entry, AT(NONE, false)},
    {SYS_renameat, rename_entry, AT(NONE, false)},
    {SYS_renameat2, rename_entry, AT(4, false)},
    {SYS_linkat, link_entry, AT(4, false)},
    {SYS_truncate, truncate_file, PATH(0, true)},
    {SYS_fchmod, change_attribute, DESCRIPTOR},
    {SYS_fchmodat, change_attribute, AT(NONE, true)},
    {SYS_fchown, change_attribute, DESCRIPTOR},
    {SYS_fchownat, change_attribute, AT(4, true)},
    {SYS_utimensat, change_attribute, AT(3, true)},
    {SYS_setxattr, change_attribute, PATH(0, true)},
    {SYS_lsetxattr, change_attribute, PATH(0, false)},
    {SYS_fsetxattr, change_attribute, DESCRIPTOR},
    {SYS_removexattr, change_attribute, PATH(0, true)},
    {SYS_lremovexattr, change_attribute, PATH(0, false)},
    {SYS_fremovexattr, change_attribute, DESCRIPTOR},
#if defined(__x86_64__)  // the older forms, which AArch64 never had
    {SYS_stat, read_status, PATH(0, true)},
    {SYS_lstat, read_status, PATH(0, false)},
    {SYS_open, open_file, {NONE, 0, 1, true}},
    {SYS_creat, open_file, PATH(0, true)},
    {SYS_access, read_attribute, PATH(0, true)},
    {SYS_readlink, read_link, PATH(0, false)},
    {SYS_mkdir, create_entry, PATH(0, false)},
    {SYS_mknod, create_entry, PATH(0, false)},
    {SYS_symlink, create_entry, PATH(1, false)},
    {SYS_unlink, remove_entry, PATH(0, false)},
    {SYS_rmdir, remove_entry, PATH(0, false)},
    {SYS_rename, rename_entry, PATH(0, false)},
    {SYS_link, link_entry, PATH(0, false)},
    {SYS_chmod, change_attribute, PATH(0, true)},
    {SYS_chown, change_attribute, PATH(0, true)},
    {SYS_lchown, change_attribute, PATH(0, false)},
    {SYS_utime, change_attribute, PATH(0, true)},
    {SYS_utimes, change_attribute, PATH(0, true)},
    {SYS_futimesat, change_attribute, AT(NONE, true)},
#endif
};

static const struct {
  int number;
  void (*handle)(Call *call);
} OTHER_CALLS[] = {
    {SYS_getdents64, list_folder},
    {SYS_getcwd, get_folder},
    {SYS_bind, check_bind},
    {SYS_connect, check_connect},
    {SYS_sendto, check_send},
    {SYS_sendmsg, check_send},
    {SYS_sendmmsg, check_send},
    {SYS_kill, check_signal},
    {SYS_tkill, check_signal},
    {SYS_tgkill, check_signal},
    {SYS_rt_sigqueueinfo, check_signal},
    {SYS_rt_tgsigqueueinfo, check_signal},
    {SYS_pidfd_send_signal, check_signal},
};

// These would get past the supervisor. Programs do without them, as they must on older kernels.
static const int MISSING_CALLS[] = {
    SYS_io_uring_setup, SYS_openat2, SYS_open_by_handle_at, SYS_mq_open, SYS_mq_unlink, SYS_msgget,
#if defined(__x86_64__)
    SYS_getdents,
#endif
};

// These change a real file through a descriptor that is only open to read, or type at a terminal.
static const unsigned REFUSED_IOCTLS[] = {FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, TIOCSTI};

static struct sock_filter program[512];
static unsigned short length;

static void add(int code, unsigned value, int skip_if_true, int skip_if_false) {
  program[length++] = (struct sock_filter){code, skip_if_true, skip_if_false, value};
}

static void load(size_t offset) { add(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0); }

static void return_if_equal(unsigned value, unsigned action) {
  add(BPF_JMP | BPF_JEQ, value, 0, 1);
  add(BPF_RET, action, 0, 0);
}

// Takes an action on a call if one half of an argument has a value.
static void return_if_argument(int number, size_t half, unsigned value, unsigned action) {
  add(BPF_JMP | BPF_JEQ, number, 0, 4);
  load(offsetof(struct seccomp_data, args) + half);
  return_if_equal(value, action);
  load(offsetof(struct seccomp_data, nr));
}

// From now on, the kernel stops this process and all that it starts at the calls in the tables.
// If the supervisor is gone, those calls fail.
void install_filter(void) {
  const unsigned missing = SECCOMP_RET_ERRNO | ENOSYS;
  load(offsetof(struct seccomp_data, arch));
  add(BPF_JMP | BPF_JEQ, ARCHITECTURE, 1, 0);
  add(BPF_RET, missing, 0, 0);
  load(offsetof(struct seccomp_data, nr));
  for (unsigned number = MAP_SHADOW_STACK; number <= FUTEX_REQUEUE; number++) {
    return_if_equal(number, SECCOMP_RET_ALLOW);
  }
  add(BPF_JMP | BPF_JGE, FIRST_UNKNOWN, 0, 1);  // a newer call may change files
  add(BPF_RET, missing, 0, 0);
  return_if_argument(SYS_newfstatat, HIGH(0), SHORTCUT_TAG, SECCOMP_RET_ALLOW);
  return_if_argument(SYS_fstat, HIGH(0), SHORTCUT_TAG, SECCOMP_RET_ALLOW);
  return_if_argument(SYS_openat, HIGH(0), SHORTCUT_TAG, SECCOMP_RET_ALLOW);  // Landlock still holds
  return_if_argument(SYS_sendto, LOW(5), 0, SECCOMP_RET_ALLOW);              // it has no address
  // The supervisor could not read a process that is not dumpable, so the call does nothing.
  return_if_argument(SYS_prctl, LOW(0), PR_SET_DUMPABLE, SECCOMP_RET_ERRNO | 0);
  for (size_t i = 0; i < COUNT(REFUSED_IOCTLS); i++) {
    return_if_argument(SYS_ioctl, LOW(1), REFUSED_IOCTLS[i], SECCOMP_RET_ERRNO | EPERM);
  }
  for (size_t i = 0; i < COUNT(FILE_CALLS); i++) {
    return_if_equal(FILE_CALLS[i].number, SECCOMP_RET_TRACE);
  }
  for (size_t i = 0; i < COUNT(OTHER_CALLS); i++) {
    return_if_equal(OTHER_CALLS[i].number, SECCOMP_RET_TRACE);
  }
  for (size_t i = 0; i < COUNT(MISSING_CALLS); i++) return_if_equal(MISSING_CALLS[i], missing);
  add(BPF_RET, SECCOMP_RET_ALLOW, 0, 0);
  // Without this flag, kernels before 5.16 also turn on a mitigation that slows all code down.
  unsigned flags = SECCOMP_FILTER_FLAG_SPEC_ALLOW;
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){length, program})) {
    die("this kernel or container gives no seccomp filters");
  }
}

// Changes or answers a stopped call, or leaves it as it is.
void decide(Call *call) {
  for (size_t i = 0; i < COUNT(FILE_CALLS); i++) {
    if (FILE_CALLS[i].number != call->number) continue;
    int error = FILE_CALLS[i].handle(call, FILE_CALLS[i].operand);
    if (error) answer(call, error);
    return;
  }
  for (size_t i = 0; i < COUNT(OTHER_CALLS); i++) {
    if (OTHER_CALLS[i].number != call->number) continue;
    OTHER_CALLS[i].handle(call);
    return;
  }
}
