// The limits that the kernel enforces by itself, whatever the supervisor does or misses.
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "sandbox.h"

// Landlock's interface, by landlock(7). The headers of a container may be older than its kernel.
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446, GET_VERSION = 1, BENEATH = 1 };
enum {
  WRITE_FILE = 1 << 1,
  CHANGE_ENTRIES = 0x1ff0,  // removing and making each kind of file
  MOVE = 1 << 13,           // from version 2; before that no file can change its folder
  TRUNCATE = 1 << 14,       // from version 3; before that the supervisor alone guards it
};
typedef struct __attribute__((packed)) {
  uint64_t rights;
  int32_t descriptor;
} Rule;

static const char *const DEVICES[] = {"/dev/null",    "/dev/zero", "/dev/full", "/dev/random",
                                      "/dev/urandom", "/dev/tty",  "/dev/ptmx", "/dev/pts"};

static void grant(int ruleset, const char *path, uint64_t rights) {
  Rule rule = {rights, open(*path ? path : "/", O_PATH | O_CLOEXEC)};
  struct stat status;
  if (rule.descriptor < 0) return;  // a machine may lack a device
  if (!fstat(rule.descriptor, &status) && !S_ISDIR(status.st_mode)) {
    rule.rights &= WRITE_FILE | TRUNCATE;
  }
  if (syscall(ADD_RULE, ruleset, BENEATH, &rule, 0)) die("Landlock refuses a rule");
  close(rule.descriptor);
}

static void restrict_writes(void) {
  long version = syscall(CREATE_RULESET, NULL, 0, GET_VERSION);
  if (version == 1) errno = EOPNOTSUPP;
  if (version < 2) die("this kernel or container gives no Landlock of Linux 5.19 or later");
  uint64_t rights = WRITE_FILE | CHANGE_ENTRIES | MOVE | (version >= 3 ? TRUNCATE : 0);
  int ruleset = syscall(CREATE_RULESET, &rights, sizeof rights, 0);
  if (ruleset < 0) die("Landlock makes no set of rules");
  for (size_t i = 0; i < COUNT(DEVICES); i++) grant(ruleset, DEVICES[i], WRITE_FILE);
  grant(ruleset, "/proc", rights & (WRITE_FILE | TRUNCATE));
  for (size_t i = 0; i < settings.path_count; i++) {
    Path path;
    format(path, "%s", settings.paths[i].path);
    // A rule is tied to an inode. So the right to make or replace a path is one on its folder.
    if (settings.paths[i].kind == ALLOWED && *path) *strrchr(path, '/') = 0;
    if (settings.paths[i].kind != RESOLVER) grant(ruleset, path, rights);
  }
  if (syscall(RESTRICT_SELF, ruleset, 0)) die("Landlock does not take the rules");
  close(ruleset);
}

// Root keeps what it needs to use files and ports, and cannot set the clock or send raw packets.
static void drop_capabilities(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct sets[2];
  if (syscall(SYS_capget, &header, sets)) die("the capabilities cannot be read");
  unsigned kept = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_DAC_READ_SEARCH |
                  1 << CAP_FOWNER | 1 << CAP_FSETID | 1 << CAP_KILL | 1 << CAP_SETGID |
                  1 << CAP_SETUID | 1 << CAP_NET_BIND_SERVICE | 1 << CAP_IPC_LOCK;
  sets[0].effective &= kept;
  sets[0].permitted &= kept;
  sets[0].inheritable &= kept;
  sets[1] = (struct __user_cap_data_struct){0};
  if (syscall(SYS_capset, &header, sets)) die("the capabilities cannot be dropped");
}

// Limits this process and all that it starts, for good.
void confine(void) {
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) die("new privileges cannot be forbidden");
  // The kernel writes a core file by itself, wherever the process is.
  if (setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0})) die("core files cannot be turned off");
  restrict_writes();
  drop_capabilities();
  install_filter();
}
