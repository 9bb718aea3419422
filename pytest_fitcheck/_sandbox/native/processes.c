// Which processes and descriptors belong to the dry run, and the signals that it may send.
//
// The supervisor adopts orphans, so a process belongs to the dry run if it descends from it.
#include <signal.h>

#include "sandbox.h"

// Gives the path under /proc of a thread's descriptor, or of its current folder.
void descriptor_link(const Call *call, int descriptor, Path link) {
  if (descriptor == AT_FDCWD) {
    format(link, "/proc/%d/cwd", call->thread);
  } else {
    format(link, "/proc/%d/fd/%d", call->thread, descriptor);
  }
}

// Returns the number after a label in a file under /proc, or -1.
static long read_field(const char *path, const char *label) {
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  long value = -1;
  char line[256];
  while (value < 0 && fgets(line, sizeof line, file)) {
    if (!strncmp(line, label, strlen(label))) value = strtol(line + strlen(label), NULL, 0);
  }
  fclose(file);
  return value;
}

long descriptor_field(const Call *call, int descriptor, const char *field) {
  Path path;
  format(path, "/proc/%d/fdinfo/%d", call->thread, descriptor);
  return read_field(path, field);
}

// Returns a process's parent, or -1 if there is no such process.
static pid_t parent_of(pid_t process) {
  Path path;
  format(path, "/proc/%d/status", process);
  return read_field(path, "PPid:");
}

bool is_inside(pid_t process) {
  while (process > 1) {
    process = parent_of(process);
    if (process == getpid()) return true;
  }
  return false;
}

// Returns the next of the dry run's processes in a listing of /proc, or 0 at its end.
static pid_t next_inside(DIR *processes) {
  for (struct dirent *entry; processes && (entry = readdir(processes));) {
    pid_t process = atoi(entry->d_name);
    if (is_inside(process)) return process;
  }
  if (processes) closedir(processes);
  return 0;
}

// Calls `visit` for each descriptor of each of the dry run's processes.
void each_open_file(void (*visit)(const OpenFile *, void *), void *context) {
  DIR *processes = opendir("/proc");
  for (pid_t process; (process = next_inside(processes));) {
    Path path;
    format(path, "/proc/%d/fd", process);
    DIR *descriptors = opendir(path);
    if (!descriptors) continue;  // it has just ended
    for (struct dirent *entry; (entry = readdir(descriptors));) {
      OpenFile file = {.process = process, .descriptor = atoi(entry->d_name)};
      if (!fstatat(dirfd(descriptors), entry->d_name, &file.status, 0)) visit(&file, context);
    }
    closedir(descriptors);
  }
}

static void clear_if_same(const OpenFile *file, void *context) {
  const struct stat **wanted = context;
  if (*wanted && same_file(&file->status, *wanted)) *wanted = NULL;
}

// Returns whether one of the dry run's processes has a descriptor for a file or a socket.
bool is_open(const struct stat *status) {
  each_open_file(clear_if_same, &status);
  return !status;
}

// Sends a signal to the dry run's members of a group, and returns whether it has any.
static bool signal_members(pid_t group, int signal) {
  bool found = false;
  DIR *processes = opendir("/proc");
  for (pid_t process; (process = next_inside(processes));) {
    if (getpgid(process) == group) found |= !kill(process, signal);
  }
  return found;
}

static void check_group(Call *call, pid_t group) {
  if (group == getpgrp()) {  // it holds the supervisor, and perhaps the user's shell pipeline
    signal_members(group, call->args[1]);
    answer(call, 0);
  } else if (group == 1 || (!signal_members(group, 0) && !kill(-group, 0))) {
    log_refusal("refused", "all", "a signal to process group %d", group);
    answer(call, -EPERM);
  }
}

// Refuses a signal to a process that the dry run did not start. Signal 0 only asks if there is one.
void check_signal(Call *call) {
  bool names_thread = call->number == SYS_tgkill || call->number == SYS_rt_tgsigqueueinfo;
  if (!(int)call->args[names_thread ? 2 : 1]) return;
  pid_t target = call->args[0];
  if (call->number == SYS_pidfd_send_signal) target = descriptor_field(call, target, "Pid:");
  if (call->number == SYS_kill && target <= 0) {
    check_group(call, target ? -target : getpgid(call->thread));
  } else if (target < 0) {
    answer(call, -ESRCH);
  } else if (!is_inside(target) && parent_of(target) >= 0) {
    log_refusal("refused", "all", "a signal to process %d", target);
    answer(call, -EPERM);
  }
}
