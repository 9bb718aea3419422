// Returning the view to an earlier state, and listing what has changed in it.
//
// A mark lists the upper tree. Rolling back removes what is not on that list. Only the first mark
// keeps copies to mend a changed file from: what a later one lists belongs to a fixture, which may
// hold state that goes with the file, and is better made anew.
#include <search.h>
#include <time.h>

#include "sandbox.h"

enum {
  MAX_COPY_BYTES = 64 << 20,
  CLOCK_TICK_MICROSECONDS = 10000,  // the coarsest clock that Linux stamps files with
};

typedef struct {
  char *path;
  struct stat status;
  char *copy;  // or NULL
} Entry;

typedef struct {
  Entry *entries;  // sorted by path
  size_t count;
  size_t brought;  // brought_count() at the time
} Mark;

static struct {
  Mark *stack;
  size_t count;
  void *dropped;   // a tree of tsearch, with the names that were made and then rolled back
  bool differs;    // the result of a walk
  bool is_spoilt;  // a process still reads what was rolled back
  FILE *changes;
} marks;

// Returns whether to go into a folder.
typedef bool Visitor(const char *path, const struct stat *status);

// Visits all that is below a folder of the upper tree, whatever modes the dry run has set.
static void walk(const char *folder, const struct stat *own, Visitor *visit) {
  bool is_closed = (own->st_mode & S_IRWXU) != S_IRWXU;
  if (is_closed) chmod(folder, own->st_mode | S_IRWXU);
  struct dirent **names = NULL;
  int count = scandir(folder, &names, NULL, NULL);
  for (int i = 0; i < count; i++) {
    Path path;
    struct stat status;
    format(path, "%s/%s", folder, names[i]->d_name);
    bool is_dot = !strcmp(names[i]->d_name, ".") || !strcmp(names[i]->d_name, "..");
    free(names[i]);
    if (is_dot || lstat(path, &status)) continue;
    if (visit(path, &status) && S_ISDIR(status.st_mode)) walk(path, &status, visit);
  }
  free(names);
  if (is_closed) chmod(folder, own->st_mode);
}

static void walk_all(Visitor *visit) {
  struct stat status;
  if (!lstat(settings.upper, &status)) walk(settings.upper, &status, visit);
}

static const char *name_of(const char *path) { return path + strlen(settings.upper); }

static int compare_entries(const void *one, const void *other) {
  return strcmp(((const Entry *)one)->path, ((const Entry *)other)->path);
}

static int compare_names(const void *one, const void *other) { return strcmp(one, other); }

static bool same_time(struct timespec one, struct timespec other) {
  return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

static Mark *last_mark(void) { return marks.stack + marks.count - 1; }

static bool is_marked(const char *path) {
  Entry key = {.path = (char *)path};
  return bsearch(&key, last_mark()->entries, last_mark()->count, sizeof key, compare_entries);
}

static bool is_unchanged(const Entry *entry) {
  struct stat now;
  if (lstat(entry->path, &now)) return false;
  if (now.st_ino != entry->status.st_ino || now.st_mode != entry->status.st_mode) return false;
  return S_ISDIR(now.st_mode) || same_time(now.st_ctim, entry->status.st_ctim);
}

static bool add_entry(const char *path, const struct stat *status) {
  Mark *mark = last_mark();
  Entry entry = {strdup(path), *status, NULL};
  const Origin *origin = origin_of(status);
  bool has_content = S_ISREG(status->st_mode) && (!origin || origin->filled);
  if (marks.count == 1 && has_content && status->st_size <= MAX_COPY_BYTES) {
    Path copy;
    format(copy, "%s/copy-%zu", settings.store, mark->count);
    if (!copy_file(path, copy)) entry.copy = strdup(copy);
  }
  mark->entries = grown(mark->entries, mark->count, sizeof entry);
  mark->entries[mark->count++] = entry;
  return true;
}

// Notes the present state, and returns its level for roll_back().
size_t set_mark(void) {
  marks.stack = grown(marks.stack, marks.count, sizeof(Mark));
  marks.stack[marks.count++] = (Mark){.brought = brought_count()};
  walk_all(add_entry);
  qsort(last_mark()->entries, last_mark()->count, sizeof(Entry), compare_entries);
  usleep(CLOCK_TICK_MICROSECONDS);  // so that the next write to any file changes its time
  return marks.count - 1;
}

static bool note_unmarked(const char *path, const struct stat *status) {
  (void)status;
  marks.differs |= !is_marked(path);
  return !marks.differs;
}

bool differs_from_mark(void) {
  if (!marks.count) return true;
  marks.differs = brought_count() != last_mark()->brought;
  for (size_t i = 0; i < last_mark()->count; i++) {
    marks.differs |= !is_unchanged(last_mark()->entries + i);
  }
  walk_all(note_unmarked);
  return marks.differs;
}

// Returns whether the dry run once made a path that has since been rolled back.
bool was_dropped(const char *name) { return tfind(name, &marks.dropped, compare_names); }

static bool remove_unmarked(const char *path, const struct stat *status) {
  if (is_marked(path)) return true;
  if (!origin_of(status) && !was_dropped(name_of(path))) {
    tsearch(strdup(name_of(path)), &marks.dropped, compare_names);
  }
  if (S_ISDIR(status->st_mode)) walk(path, status, remove_unmarked);
  marks.differs |= remove(path) != 0;
  return false;
}

// Writes in place where it can, since the file may be open, as a log is.
static bool mend(Entry *entry) {
  struct stat now;
  if (!entry->copy) return false;
  if (!lstat(entry->path, &now) && now.st_ino != entry->status.st_ino) unlink(entry->path);
  if (!lstat(entry->path, &now) && !S_ISREG(now.st_mode)) return false;
  chmod(entry->path, S_IRUSR | S_IWUSR);
  if (copy_file(entry->copy, entry->path)) return false;
  chmod(entry->path, entry->status.st_mode);
  struct timespec times[] = {entry->status.st_atim, entry->status.st_mtim};
  utimensat(AT_FDCWD, entry->path, times, 0);
  usleep(CLOCK_TICK_MICROSECONDS);
  return !lstat(entry->path, &entry->status);
}

// Drops the later marks, and returns whether the view is now as it was at this one.
bool roll_back(size_t level) {
  if (level >= marks.count) return false;
  for (; marks.count > level + 1; marks.count--) {
    for (size_t i = 0; i < last_mark()->count; i++) free(last_mark()->entries[i].path);
    free(last_mark()->entries);
  }
  marks.differs = false;
  walk_all(remove_unmarked);
  if (!forget_brought(last_mark()->brought)) marks.is_spoilt = true;
  marks.differs |= marks.is_spoilt;
  // Folders come before their entries, so nothing is mended by way of a link that replaced one.
  for (size_t i = 0; i < last_mark()->count && !marks.differs; i++) {
    Entry *entry = last_mark()->entries + i;
    marks.differs = !is_unchanged(entry) && !mend(entry);
  }
  return !marks.differs;
}

static void write_change(const char *name) { fwrite(name, 1, strlen(name) + 1, marks.changes); }

static bool list_if_changed(const char *path, const struct stat *status) {
  const Origin *origin = origin_of(status);
  bool in_place = origin && origin_at(name_of(path)) == origin;
  bool same = in_place && status->st_mode == origin->original.st_mode;
  if (same && !S_ISDIR(status->st_mode))
    same = same_time(status->st_mtim, origin->original.st_mtim);
  if (!same) write_change(name_of(path));
  return in_place;
}

// Writes the paths that were made, changed or removed to the file "changes", each with a NUL.
void write_changes(void) {
  Path path;
  format(path, "%s/changes", settings.folder);
  marks.changes = fopen(path, "we");
  if (!marks.changes) return;  // the dry run is being removed
  walk_all(list_if_changed);
  for (size_t i = 0; i < brought_count(); i++) {
    struct stat status;
    format(path, "%s%s", settings.upper, brought_path(i));
    if (!is_real(brought_path(i)) && lstat(path, &status)) write_change(brought_path(i));
  }
  fclose(marks.changes);
}
