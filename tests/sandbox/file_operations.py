"""Does the file operations on its input in the current folder, and prints what each gave.

A path is a name, or a pair of a start and a name. The start is a slot of open descriptors, or "/"
for an absolute path.
"""

# ruff: noqa: PTH109, PTH115, PTH208, PTH211
import errno
import json
import mmap
import os
import stat
import sys

ROOT = os.getcwd()
SLOTS = {}


def at(path, keyword="dir_fd"):
    if isinstance(path, str):
        return path, {}
    start, name = path
    return (f"{ROOT}/{name}", {}) if start == "/" else (name, {keyword: SLOTS[start]})


def call(function, path, *args, **options):
    name, start = at(path)
    return function(name, *args, **start, **options)


def pair(function, source, target, **options):
    (one, first), (other, second) = at(source, "src_dir_fd"), at(target, "dst_dir_fd")
    function(one, other, **first, **second, **options)


def opened(path, flags, use):
    descriptor = call(os.open, path, flags, 0o666)
    try:
        return use(descriptor)
    finally:
        os.close(descriptor)


def described(status):
    is_folder = stat.S_ISDIR(status.st_mode)
    return oct(status.st_mode), None if is_folder else (status.st_size, status.st_nlink)


def write_mapped(descriptor):
    with mmap.mmap(descriptor, 0) as mapped:
        mapped[:1] = b"M"


def keep(slot, path, flags):
    SLOTS[slot] = call(os.open, path, getattr(os, flags))


def tree(path):
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            content = {name: tree(f"{path}/{name}") for name in sorted(os.listdir(path))}
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        else:
            content = OPERATIONS["read"](path)
    except PermissionError:
        return "closed"
    return described(status), content


def listed(descriptor):
    with os.scandir(descriptor) as entries:
        return sorted((entry.name, entry.is_symlink()) for entry in entries)


def writing(flags):
    return lambda path: opened(path, os.O_WRONLY | flags, lambda file: os.write(file, b"new"))


OPERATIONS = {
    "create": writing(os.O_CREAT | os.O_TRUNC),
    "create_new": writing(os.O_CREAT | os.O_EXCL),
    "append": writing(os.O_APPEND),
    "read": lambda path: opened(path, os.O_RDONLY, lambda file: os.read(file, 99).decode()),
    "map": lambda path: opened(path, os.O_RDWR, write_mapped),
    "list": lambda path: opened(path, os.O_RDONLY | os.O_DIRECTORY, listed),
    "stat": lambda path: described(call(os.stat, path)),
    "lstat": lambda path: described(call(os.lstat, path)),
    "readlink": lambda path: call(os.readlink, path),
    "mkdir": lambda path: call(os.mkdir, path),
    "rmdir": lambda path: call(os.rmdir, path),
    "unlink": lambda path: call(os.unlink, path),
    "touch": lambda path: (call(os.utime, path, (1, 2)), call(os.stat, path).st_mtime),
    "chmod": lambda path, mode: call(os.chmod, path, mode),
    "rename": lambda source, target: pair(os.rename, source, target),
    "link": lambda source, target: pair(os.link, source, target, follow_symlinks=False),
    "same": lambda one, other: os.path.samestat(call(os.stat, one), call(os.stat, other)),
    "symlink": lambda text, path: os.symlink(text, at(path)[0], **at(path)[1]),
    "truncate": os.truncate,
    "chdir": lambda path: (os.chdir(path), os.path.relpath(os.getcwd(), ROOT)),
    "keep": keep,
    "fchdir": lambda slot: (os.chdir(SLOTS[slot]), os.path.relpath(os.getcwd(), ROOT)),
    "fchmod": lambda slot, mode: os.fchmod(SLOTS[slot], mode),
    "fstat": lambda slot: described(os.fstat(SLOTS[slot])),
    "flist": lambda slot: listed(SLOTS[slot]),
    "fwrite": lambda slot: os.write(SLOTS[slot], b"by descriptor"),
    "ftruncate": lambda slot, size: os.ftruncate(SLOTS[slot], size),
    "fread": lambda slot: os.pread(SLOTS[slot], 99, 0).decode(),
}


def main():
    for name, *arguments in json.load(sys.stdin):
        try:
            result = OPERATIONS[name](*arguments)
        except OSError as error:
            result = errno.errorcode[error.errno]
        except (KeyError, ValueError) as error:  # an empty slot, or an empty file to map
            result = type(error).__name__
        print(name, arguments, result)
    print(tree(ROOT))


if __name__ == "__main__":
    main()
