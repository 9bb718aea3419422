"""Starting a dry run's first process on virtual cards, in a sandbox."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._core import sandbox_settings
from ..._core.device import Device
from ..._core.errors import Unsupported
from ..._core.native import built_once, compile_c, find_compiler
from ..._core.project import PACKAGE
from ..._core.units import GIB
from .allowed import Allowed
from .machine import VirtualMachine
from .scratch import ScratchFolder

MAX_SCRATCH_BYTES = 16 * GIB
_NATIVE, _SITE = PACKAGE / "_sandbox" / "native", PACKAGE / "_sandbox" / "site"
_SUPERVISOR, _SHORTCUT = "fitcheck-sandbox", "shortcut.so"
# The C library asks these services for hosts and users, as nsswitch.conf(5) tells it to.
_RESOLVERS = ("/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/var/lib/sss/pipes/nss")
_VARIABLES = {
    # These clients are not Python's, so the methods of their requests cannot be seen.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    # Inductor keeps those outside its cache folder, so each test would compile them anew.
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
}


class Launcher:
    """Gives the command line and the environment of one dry run. ``close`` removes all of it.

    ``own_folder`` is a cache of fitcheck's that the dry run writes. Raises ``Unsupported`` with
    the cause and the cure if the virtual GPU cannot start.
    """

    def __init__(
        self, card: Device, count: int, allowed: Allowed, own_folder: Path | None = None
    ) -> None:
        self.machine = VirtualMachine(card, count)
        self._allowed = allowed
        self._cache = self.machine.library_folder.parent.resolve()
        self._own_folders = [self._cache, *filter(None, [own_folder])]

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Return the command line that runs a program in the sandbox. Use it only once."""
        if self._allowed.everything:
            return list(arguments)
        options = []
        for folder in self._own_folders:
            with contextlib.suppress(OSError):  # the cache then keeps nothing
                folder.mkdir(parents=True, exist_ok=True)
            options += ["--own", str(folder.resolve())]
        for path in self._allowed.paths:
            Path(path).parent.mkdir(parents=True, exist_ok=True)  # Landlock's rule needs it
            options += ["--allow", path]
        for path in _RESOLVERS:
            options += ["--resolver", os.path.realpath(path)]
        for host, port in self._allowed.addresses:
            with contextlib.suppress(OSError, UnicodeError):  # only a proxy may know the name
                for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                    options += ["--address", f"{address[0]} {port}"]
        return _supervised(self.machine.folder, options, arguments)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the whole environment of the program."""
        variables = {**inherited, **self.machine.environment(inherited)}
        if self._allowed.everything:
            return variables
        addresses = self._allowed.addresses
        if (
            sandbox_settings.VARIABLE in os.environ
        ):  # an inner sandbox cannot allow more than the outer one
            addresses = tuple(
                each for each in addresses if each in sandbox_settings.settings().addresses
            )
        settings = [str(self.machine.folder / "findings"), str(self._cache), addresses]
        variables["PYTHONPATH"] = os.pathsep.join([str(_SITE), variables["PYTHONPATH"]])
        variables["LD_PRELOAD"] += f"{os.pathsep}{_built_folder() / _SHORTCUT}"
        return variables | _VARIABLES | {sandbox_settings.VARIABLE: json.dumps(settings)}

    def changes(self) -> list[Path]:
        """Return the paths that the program made, changed or removed, once it has ended."""
        listing = self.machine.folder / "changes"
        names = listing.read_bytes().split(b"\0")[:-1] if listing.exists() else []
        return sorted({Path(os.fsdecode(name)) for name in names})

    def close(self) -> None:
        """Kill what is left of the dry run, and drop what it wrote."""
        self.machine.close()


def why_no_sandbox(allowed: Allowed, option: str) -> str | None:
    """Return what keeps a needed sandbox from starting, and how ``option`` does without one."""
    cause = None if allowed.everything else _try_sandbox()
    return cause and (
        f"nothing is dry-run, since the sandbox cannot start: {cause}; with {option}=all "
        "a dry run goes without it, and what it writes or sends is real"
    )


@functools.cache
def _try_sandbox() -> str | None:
    try:
        with contextlib.closing(ScratchFolder()) as scratch:
            trial = _supervised(scratch.path, [], [sys.executable, "-I", "-S", "-c", ""])
            done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True)
    except (Unsupported, OSError) as error:
        return str(error)
    if not done.returncode:
        return None
    return os.fsdecode(done.stderr).strip() or f"a trial ended with status {done.returncode}"


def _supervised(folder: Path, options: Sequence[str], arguments: Sequence[str]) -> list[str]:
    scratch = ["--folder", str(folder), "--most-bytes", str(MAX_SCRATCH_BYTES)]
    log = ["--log", str(folder / "findings")]
    return [str(_built_folder() / _SUPERVISOR), *scratch, *log, *options, "--", *arguments]


def _built_folder() -> Path:
    return built_once("sandbox", sorted(_NATIVE.rglob("*.[ch]")), _build)


def _build(draft: Path) -> None:
    for output, folder, flags in [
        (_SUPERVISOR, _NATIVE, []),
        (_SHORTCUT, _NATIVE / "preloaded", ["-shared"]),
    ]:
        sources = map(str, sorted(folder.glob("*.c")))
        compile_c(find_compiler(), draft, "-O1", "-D_GNU_SOURCE", *flags, *sources, "-o", output)
