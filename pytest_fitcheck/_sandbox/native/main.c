// Starts a command, traces it and all that it starts, and ends as the command ends.
//
// When the supervisor is gone, however that happens, the kernel kills every process that it traced.
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "sandbox.h"

enum {
  TRACING = PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC |
      PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK,
  END_OF_CALL = SIGTRAP | 0x80,
  CHECK_MICROSECONDS = 100000,
  // Calls come in bursts, and waking from sleep takes longer than deciding one.
  POLLS_BEFORE_SLEEP = 20,
  NOT_EXECUTABLE = 126,  // as in a shell
  NOT_FOUND = 127,
};

// A changed call that the kernel is making.
typedef struct {
  Call original, changed;
} Pending;

static struct {
  pid_t command, parent;
  Pending *pending;
  size_t pending_count;
  volatile sig_atomic_t check_is_due;
} state;

static _Noreturn void run_command(char **command, int channel) {
  char byte = 0;
  if (settings.nested && readlink(REQUESTS "release", &byte, 1) < 0) die("it cannot be nested");
  if (write(channel, &byte, 1) != 1 || read(channel, &byte, 1) != 1) _exit(1);  // it is not traced
  if (!settings.nested) confine();  // or else the outer limits hold already
  execvp(command[0], command);
  int status = errno == ENOENT ? NOT_FOUND : NOT_EXECUTABLE;
  fprintf(stderr, "fitcheck: cannot run %s: %s\n", command[0], strerror(errno));
  _exit(status);
}

static void start(char **command) {
  int channel[2];
  char byte;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel)) die("no socket can be made");
  state.command = fork();
  if (state.command < 0) die("no process can be started");
  close(channel[state.command ? 1 : 0]);
  if (!state.command) run_command(command, channel[1]);
  if (read(channel[0], &byte, 1) != 1 || ptrace(PTRACE_SEIZE, state.command, 0, TRACING)) {
    die("this kernel, container or debugger does not let a process trace its child");
  }
  if (write(channel[0], &byte, 1) != 1) die("the command has ended");
  close(channel[0]);
}

// A terminal and a signal to the group reach the command by themselves.
static void pass_on(int signal, siginfo_t *details, void *context) {
  (void)context;
  if (details->si_pid == state.parent) kill(state.command, signal);
}

static void note_check_is_due(int signal) { state.check_is_due = signal; }

static void handle_signals(void) {
  const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
  const int ignored[] = {SIGTSTP, SIGTTIN, SIGTTOU, SIGPIPE, SIGXFSZ};
  struct sigaction passing = {.sa_sigaction = pass_on, .sa_flags = SA_SIGINFO | SA_RESTART};
  for (size_t i = 0; i < COUNT(passed_on); i++) sigaction(passed_on[i], &passing, NULL);
  for (size_t i = 0; i < COUNT(ignored); i++) signal(ignored[i], SIG_IGN);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = note_check_is_due}, NULL);
  struct timeval period = {0, CHECK_MICROSECONDS};
  setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
}

// Removes a thread's pending call from the list, and returns whether it had one.
static bool take_pending(pid_t thread, Pending *taken) {
  for (size_t i = 0; i < state.pending_count; i++) {
    if (state.pending[i].original.thread != thread) continue;
    *taken = state.pending[i];
    state.pending[i] = state.pending[--state.pending_count];
    return true;
  }
  return false;
}

// Settles the call at which a thread has stopped, and returns the request that resumes it.
static int begin_call(pid_t thread) {
  Call original;
  if (!read_call(thread, &original)) return PTRACE_CONT;
  Call call = original;
  if (!begin_reopening(&call)) {
    settle(&call);
    Call first = original;  // settling may have made a reopening due, which has to come first
    if (begin_reopening(&first)) call = first;
  }
  bool changed =
      call.number != original.number || memcmp(call.args, original.args, sizeof call.args);
  changed |= call.repeats;
  if (changed || call.answered) write_call(&call);
  if (call.releases) return PTRACE_DETACH;
  if (call.answered || !changed) return PTRACE_CONT;
  state.pending = grown(state.pending, state.pending_count, sizeof(Pending));
  state.pending[state.pending_count++] = (Pending){original, call};
  return PTRACE_SYSCALL;
}

// Acts on one stop, as ptrace(2) describes them, and resumes the thread.
static void handle_stop(pid_t thread, int status) {
  int event = status >> 16, signal = WSTOPSIG(status), request = PTRACE_CONT;
  Pending pending;
  unsigned long former = thread;  // a thread that calls exec takes over the id of its process
  if (event == PTRACE_EVENT_SECCOMP) request = begin_call(thread);
  if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) request = PTRACE_LISTEN;  // job control
  if (event == PTRACE_EVENT_EXEC) {
    ptrace(PTRACE_GETEVENTMSG, thread, 0, &former);
    take_pending(former, &pending);
    take_pending(thread, &pending);
  }
  if (signal == END_OF_CALL && take_pending(thread, &pending)) {
    long result = restore_call(&pending.original, &pending.changed);
    if (pending.changed.repeats) end_reopening(thread, result);
  }
  ptrace(request, thread, 0, event || signal == END_OF_CALL ? 0L : (long)signal);
}

static void check_limits(void) {
  state.check_is_due = false;
  if (getppid() != state.parent) _exit(1);
  if (!is_over_bound()) return;
  fprintf(stderr,
          "fitcheck: stopped at %.1f GiB of files, the bound on the sandbox's scratch space\n",
          settings.most_bytes / (double)(1 << 30));
  _exit(1);
}

static pid_t next_event(int *status) {
  for (int i = 0; i < POLLS_BEFORE_SLEEP; i++) {
    pid_t thread = waitpid(-1, status, __WALL | (settings.nested ? 0 : WNOHANG));
    if (thread) return thread;
    sched_yield();
  }
  return waitpid(-1, status, __WALL);
}

// Returns the command's status once it has ended.
static int supervise(void) {
  for (;;) {
    if (state.check_is_due) check_limits();
    int status;
    Pending pending;
    pid_t thread = next_event(&status);
    if (thread < 0 && errno != EINTR) die("the command is lost");
    if (thread < 0) continue;
    if (WIFSTOPPED(status)) {
      handle_stop(thread, status);
    } else if (thread == state.command) {
      return status;
    } else {
      take_pending(thread, &pending);
    }
  }
}

int main(int count, char **arguments) {
  (void)count;
  char byte;
  state.parent = getppid();
  char **command = read_settings(arguments + 1);
  settings.nested = readlink(REQUESTS "present", &byte, 1) > 0;
  prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
  start_upper_tree();
  start_counting_space();
  start(command);
  handle_signals();
  struct rlimit files;  // each folder that is brought up takes a descriptor
  getrlimit(RLIMIT_NOFILE, &files);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
  Path folder;  // listing.c hides the scratch space only in a folder that has been brought up
  format(folder, "%.*s", (int)(strrchr(settings.folder, '/') - settings.folder), settings.folder);
  if (!is_real(folder)) bring(folder);

  int status = supervise();
  write_changes();
  if (WIFSIGNALED(status)) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(WTERMSIG(status), SIG_DFL);
    raise(WTERMSIG(status));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
