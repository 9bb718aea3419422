// Messages between ranks, as files in the machine's folder. Only real bytes travel.
#include "messages.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "arena.h"
#include "values.h"

enum { PATH = 4096, SECONDS_UNTIL_NAMED = 1 };

static double timeout_seconds;

// torch's watchdog cannot see a call that waits on the host, so the wait keeps the time itself.
// The longest of a process's timeouts holds for all its groups.
void fitcheck_allow_waiting(double seconds) {
  if (seconds > timeout_seconds) timeout_seconds = seconds;
}

static char *path_of(char path[PATH], const char *kind, uint64_t key) {
  snprintf(path, PATH, "%s/%s-%016llx", getenv("FITCHECK_VIRTUAL_GPU") ?: "", kind,
           (unsigned long long)key);
  return path;
}

// FNV-1a, over one more number.
uint64_t hashed(uint64_t key, uint64_t number) {
  for (int byte = 0; byte < 8; byte++) key = (key ^ (number >> 8 * byte & 255)) * 0x100000001b3;
  return key;
}

static bool write_file(const char *kind, uint64_t key, const void *head, size_t head_bytes,
                       const void *rest, size_t bytes) {
  char draft[PATH], path[PATH];
  FILE *file = fopen(path_of(draft, "draft", key), "we");
  if (!file) return false;
  bool whole = fwrite(head, 1, head_bytes, file) == head_bytes &&
               (!bytes || fwrite(rest, 1, bytes, file) == bytes);
  return !fclose(file) && whole && !rename(draft, path_of(path, kind, key));
}

// Returns false if another rank of the group has taken this card.
bool claim_card(uint64_t group, int card) {
  char path[PATH];
  FILE *file = fopen(path_of(path, "card", hashed(group, card)), "wxe");
  return file ? !fclose(file) : errno != EEXIST;
}

// Lets the other ranks learn whether this one is still running.
void announce_rank(uint64_t group, int rank) {
  pid_t pid = getpid();
  write_file("rank", hashed(group, rank), &pid, sizeof pid, NULL, 0);
}

static bool has_ended(uint64_t group, int rank) {
  char path[PATH], state = 'Z';
  pid_t pid = 0;
  FILE *file = fopen(path_of(path, "rank", hashed(group, rank)), "re");
  if (!file) return false;  // it has yet to join
  bool known = fread(&pid, sizeof pid, 1, file);
  fclose(file);
  snprintf(path, PATH, "/proc/%d/stat", pid);
  file = fopen(path, "re");
  if (!file) return known && kill(pid, 0) && errno == ESRCH;
  known = fscanf(file, "%*d (%*[^)]) %c", &state) == 1;
  fclose(file);
  return known && state == 'Z';
}

static uint64_t key_of(Route route) {
  return hashed(hashed(hashed(route.group, route.from), route.to), route.number);
}

bool post_message(Route route, const char *call, const void *start, size_t bytes) {
  Message head = {.bytes = bytes,
                  .state = on_device(start) || !bytes ? fitcheck_state(start, bytes) : REAL};
  if (bytes > MAX_VALUE_BYTES || head.state < ASSUMED) head.state = UNKNOWN;
  snprintf(head.call, sizeof head.call, "%s", call);
  return write_file("message", key_of(route), &head, sizeof head, start, head.state ? bytes : 0);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

// A long wait is written to a file, which stays if the process is killed. findings.py reads it.
static FILE *wait_for(const char *path, Route route, const char *call, char *failure) {
  char text[MAX_FAILURE / 2], named[PATH] = "";
  double start = now();
  FILE *file;
  snprintf(text, sizeof text, "rank %d waited for rank %d in %s", route.world_to, route.world_from,
           call);
  for (bool ended = false; !(file = fopen(path, "re")) && !*failure;) {
    double waited = now() - start, limit = timeout_seconds ?: 600;
    if (ended)
      snprintf(failure, MAX_FAILURE, "%s, but that rank has ended", text);
    else if (waited > limit)
      snprintf(failure, MAX_FAILURE, "%s until the group's timeout of %g s", text, limit);
    ended = waited > 0.1 && has_ended(route.group, route.from);  // it may have posted just before
    if (waited > SECONDS_UNTIL_NAMED && !*named &&
        write_file("waiting", key_of(route), text, strlen(text), NULL, 0))
      path_of(named, "waiting", key_of(route));
    usleep(waited < 0.04 ? 50 + waited * 250000 : 10000);
  }
  if (*named) unlink(named);
  if (file) *failure = 0;
  return file;
}

// Returns a message to be freed, or else NULL with the cause in `failure`.
Message *take_message(Route route, const char *call, char failure[MAX_FAILURE]) {
  char path[PATH];
  Message head = {0}, *message = NULL;
  *failure = 0;
  FILE *file = wait_for(path_of(path, "message", key_of(route)), route, call, failure);
  if (!file) return NULL;
  bool whole = fread(&head, sizeof head, 1, file);
  size_t bytes = whole && head.state ? head.bytes : 0;
  message = malloc(sizeof head + bytes);
  if (!message) abort();
  *message = head;
  if (fread(message->content, 1, bytes, file) != bytes) message->state = UNKNOWN;
  fclose(file);
  unlink(path);
  if (!strcmp(head.call, call)) return message;
  snprintf(failure, MAX_FAILURE, "rank %d called %s where rank %d called %s", route.world_to, call,
           route.world_from, head.call);
  free(message);
  return NULL;
}
