"""The private view of the files: it acts as a plain copy would, and leaves the real ones alone."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox_support import python, sandboxed, state_of
from support import virtual_gpu

from pytest_fitcheck._control.launch import sandbox
from pytest_fitcheck._control.launch.guard import remove_folder

pytestmark = virtual_gpu

NAMES = ["f", "g", "d", "d/f", "d/e", "d/e/f", "empty", "n", "d/n", "n/f", "e", "to_d", "to_d/f"]
NAMES += ["to_f", "to_n", "d/twin", "d/", "n/", "f/", "d/e/../f", "./d/./n"]
names, slots = st.sampled_from(NAMES), st.integers(0, 1)
paths = names | st.tuples(st.just("/"), names) | st.tuples(slots, names)
# Each can be searched: docs/sandbox.md has the limit on folders that cannot.
modes, sizes = st.sampled_from([0o755, 0o700, 0o555, 0o500, 0o300]), st.integers(0, 12)
ON_A_PATH = "create create_new append read map list stat lstat readlink mkdir rmdir unlink touch"
operations = st.one_of(
    st.tuples(st.sampled_from(ON_A_PATH.split()), paths),
    st.tuples(st.sampled_from(["create", "append", "unlink", "rmdir", "mkdir"]), paths),
    st.tuples(st.sampled_from(["rename", "rename", "link", "same"]), paths, paths),
    st.tuples(st.just("symlink"), names, paths),
    st.tuples(st.just("chmod"), paths, modes),
    st.tuples(st.just("truncate"), names, sizes),
    st.tuples(st.just("chdir"), names),
    st.tuples(st.just("keep"), slots, paths, st.sampled_from(["O_RDONLY", "O_RDWR"])),
    st.tuples(st.sampled_from(["fchdir", "fstat", "flist", "fwrite", "fread"]), slots),
    st.tuples(st.just("fchmod"), slots, modes),
    st.tuples(st.just("ftruncate"), slots, sizes),
)
OPEN_BOTH = [("keep", 0, "d", "O_RDONLY"), ("keep", 1, "g", "O_RDONLY")]


def make_tree(parent, name):
    root = parent / name / "root"
    for folder in ("d/e", "empty"):
        (root / folder).mkdir(parents=True)
    for file in ("f", "g", "d/f", "d/e/f"):
        (root / file).write_text(f"real {file}")
    (root / "d/twin").hardlink_to(root / "f")
    for target in "dfn":
        (root / f"to_{target}").symlink_to(target)
    return root


@given(st.lists(operations, min_size=10, max_size=40))
def test_any_operations_give_what_they_give_on_a_plain_copy(steps):
    parent = Path(tempfile.mkdtemp()).resolve()
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("file_operations.py")]
    text = json.dumps([*OPEN_BOTH, *steps])
    try:
        plain, real = make_tree(parent, "plain"), make_tree(parent, "real")
        before = state_of(parent / "real")
        expected = subprocess.check_output(command, cwd=plain, input=text, text=True)
        done = sandboxed(real, *command, input=text)
        assert done.stdout.splitlines() == expected.splitlines(), done.stderr
        assert state_of(parent / "real") == before
    finally:
        remove_folder(parent)


@pytest.fixture
def root(tmp_path):
    """A tree that has to be the same after the test."""
    root = make_tree(tmp_path, "tree")
    before = state_of(root)
    yield root
    assert state_of(root) == before


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("cp -a d c && rm -r d && mv c d2 && find d2 -type f | sort", "d2/e/f d2/f d2/twin"),
        ("tar cf t.tar d && rm -r d && tar xf t.tar && cat d/e/f", "real d/e/f"),
        ("sed -i s/real/made/ g && cat g", "made g"),
        (
            "cd d/e && mv ../../d ../../z && basename $(dirname $(/bin/pwd)) && cat f",
            "z real d/e/f",
        ),
        ("echo 'int main(){puts(\"ran\");}' > a.c && cc -w -include stdio.h a.c && ./a.out", "ran"),
        ("cp /bin/sh i && printf '#!./i -e\\necho $0 $1' > s && chmod +x s && ./s x", "./s x"),
        ("mkfifo p && (echo through > p &) && cat p", "through"),
        ("mkdir many && cd many && seq 3000 | xargs touch && cd .. && rm -r many && echo ok", "ok"),
    ],
)
def test_programs_work_in_it(root, script, printed):
    done = sandboxed(root, "sh", "-c", script)
    assert (done.stdout.split(), done.stderr) == (printed.split(), "")


def test_a_large_real_folder_is_listed_and_emptied(tmp_path):
    for number in range(3000):
        (tmp_path / f"{number:040}").touch()
    source = """
import os
open("new", "w").close()
print(len(set(os.listdir())))
for entry in os.scandir():
    os.unlink(entry)
print(os.listdir())
"""
    assert python(tmp_path, source).stdout == "3001\n[]\n"
    assert len(list(tmp_path.iterdir())) == 3000


def test_a_static_binary_with_no_environment_gets_the_view_too(root, tmp_path):
    (tmp_path / "w.c").write_text(
        "#include <stdio.h>\n#include <sys/stat.h>\n"
        'int main(void) { return fputs("made up", fopen("f", "w")) < 0 || chmod("g", 0); }'
    )
    subprocess.run(["cc", "-static", "w.c", "-o", "w"], cwd=tmp_path, check=True)
    assert sandboxed(root, "sh", "-c", f"env -i {tmp_path}/w && cat f").stdout == "made up"


def test_sqlite_shared_memory_and_sockets_work(root):
    source = """
import multiprocessing as mp, os, socket, sqlite3, tempfile
from multiprocessing import shared_memory
with sqlite3.connect("runs.db") as database:
    database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (7)")
print(sqlite3.connect("runs.db").execute("SELECT x FROM t").fetchone()[0])
with mp.Manager() as manager, mp.Pool(1) as pool:
    print(manager.list([8])[0], pool.apply(abs, [-9]))
print(shared_memory.SharedMemory(create=True, size=8).name)
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("s"), server.listen(), client.connect("s")
"""
    *numbers, name = python(root, source).stdout.split()
    assert numbers == ["7", "8", "9"]
    assert not Path("/dev/shm", name).exists()


def test_a_real_pipe_is_not_written(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    done = sandboxed(tmp_path, "sh", "-c", "echo made up > pipe")
    assert done.returncode
    assert [refusal.what for refusal in done.findings.refused] == [f"a write to {tmp_path}/pipe"]


def test_it_lists_what_it_dropped(root):
    done = sandboxed(root, "sh", "-c", "echo >> g; rm d/f; mkdir -p n/m; chmod 700 empty; : >> f")
    assert done.changes == [root / name for name in ("d/f", "empty", "g", "n")]


def test_allowed_paths_are_real_and_nothing_beside_them_is(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").touch()
    (tmp_path / "beside").write_text("real")
    script = """
rm -r out && mkdir out && echo kept > out/new && echo kept > new/deep/file
echo saved > draft && mv draft model.pt
ln beside out/link || ln -s ../beside out/link
echo made up > out/link && echo made up > other
"""
    done = sandboxed(tmp_path, "sh", "-ec", script, allow=["out", "model.pt", "new/deep/file"])
    assert done.returncode == 0, done.stderr
    files = {
        str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()
    }
    kept = {"out/new": "kept\n", "new/deep/file": "kept\n", "model.pt": "saved\n"}
    assert files == {**kept, "beside": "real", "out/link": "real"}


def test_a_real_file_is_not_moved_into_the_view_and_lost(tmp_path):
    (tmp_path / "model.pt").write_text("real")
    source = "import os; os.rename('model.pt', 'backup.pt')"
    done = sandboxed(tmp_path, sys.executable, "-c", source, allow=["model.pt"])
    assert "Invalid cross-device link" in done.stderr
    assert (tmp_path / "model.pt").read_text() == "real"


@pytest.mark.parametrize("opened", ["open('big', 'wb')", "tempfile.TemporaryFile()"])
def test_the_scratch_space_is_bounded(root, monkeypatch, opened):
    monkeypatch.setattr(sandbox, "MAX_SCRATCH_BYTES", 2**24)
    source = f"import tempfile, time\nf = {opened}\nf.write(bytes(2**25))\ntime.sleep(100)"
    done = sandboxed(root, sys.executable, "-c", source)
    assert done.returncode == 1
    assert "the bound on the sandbox's scratch space" in done.stderr


def test_moving_a_large_file_copies_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SCRATCH_BYTES", 2**20)
    (tmp_path / "large").write_bytes(b"x" * 2**24)
    done = sandboxed(tmp_path, "sh", "-c", "mv large moved && sleep 0.3 && tr -d x < moved | wc -c")
    assert (done.returncode, done.stdout) == (0, "0\n")


def test_a_descriptor_that_reads_a_real_file_sees_what_is_written_to_it(root):
    source = """
import os
reader = os.open("g", os.O_RDONLY)
print(os.read(reader, 5), os.get_inheritable(reader), len(os.listdir("/proc/self/fd")))
open("g", "a").write(" and more")
print(os.read(reader, 99), os.get_inheritable(reader), len(os.listdir("/proc/self/fd")))
"""
    assert python(root, source).stdout == "b'real ' False 5\nb'g and more' False 5\n"
