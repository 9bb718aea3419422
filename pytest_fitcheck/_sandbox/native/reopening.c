// Moving descriptors that read a real file to its counterpart, once that has content of its own.
//
// Only a process itself can replace its descriptor. So when it next stops, it is given one of the
// calls that do so in place of its own call, which it then makes again.
#include "sandbox.h"

typedef struct {
  OpenFile file;
  char *pin;
  enum { OPEN, SEEK, REPLACE, CLOSE } step;
  int spare;     // the descriptor that OPEN gave
  pid_t thread;  // the one that is taking a step, or 0
} Reopening;

static struct {
  Reopening *items;
  size_t count;
} queue;

static void queue_if_reading(const OpenFile *file, void *context) {
  Origin *origin = context;
  if (!same_file(&file->status, &origin->original)) return;
  Call holder = {.thread = file->process};
  if (descriptor_field(&holder, file->descriptor, "flags:") & (O_PATH | O_ACCMODE)) return;
  queue.items = grown(queue.items, queue.count, sizeof(Reopening));
  queue.items[queue.count++] = (Reopening){.file = *file, .pin = strdup(origin->pin)};
  origin->reopened = true;
}

void reopen_readers(Origin *origin) { each_open_file(queue_if_reading, origin); }

static void drop(Reopening *item) {
  free(item->pin);
  *item = queue.items[--queue.count];
}

static bool still_reads(const Reopening *item) {
  Path link;
  struct stat status;
  format(link, "/proc/%d/fd/%d", item->file.process, item->file.descriptor);
  return !stat(link, &status) && same_file(&status, &item->file.status);
}

static void set_call(Call *call, long number, long first, long second, long third) {
  call->number = number;
  call->args[0] = first;
  call->args[1] = second;
  call->args[2] = third;
  call->repeats = true;
}

static void take_step(Reopening *item, Call *call) {
  int descriptor = item->file.descriptor;
  item->thread = call->thread;
  if (item->step == OPEN) {
    set_call(call, SYS_openat, AT_FDCWD, push_text(call, item->pin), O_RDONLY | O_CLOEXEC);
  } else if (item->step == SEEK) {
    set_call(call, SYS_lseek, item->spare, descriptor_field(call, descriptor, "pos:"), SEEK_SET);
  } else if (item->step == REPLACE && still_reads(item)) {
    int flags = descriptor_field(call, descriptor, "flags:") & O_CLOEXEC;
    set_call(call, SYS_dup3, item->spare, descriptor, flags);
  } else {
    item->step = CLOSE;
    set_call(call, SYS_close, item->spare, 0, 0);
  }
}

// Turns a call into the next step of a reopening in its process, and returns whether there is one.
bool begin_reopening(Call *call) {
  for (size_t i = queue.count; i--;) {
    Reopening *item = queue.items + i;
    Path task;
    format(task, "/proc/%d/task/%d", item->file.process, call->thread);
    if (item->thread) continue;
    if (item->step == OPEN && !still_reads(item)) {
      drop(item);
    } else if (!access(task, F_OK)) {
      take_step(item, call);
      return true;
    }
  }
  return false;
}

void end_reopening(pid_t thread, long result) {
  for (size_t i = queue.count; i--;) {
    Reopening *item = queue.items + i;
    if (item->thread != thread) continue;
    item->thread = 0;
    if (item->step == OPEN) item->spare = result;
    if (item->step == CLOSE || item->spare < 0) {
      drop(item);
    } else {
      item->step++;
    }
  }
}
