"""Running a program in a sandbox, and servers outside it."""

import contextlib
import os
import stat
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import DEVICES

from pytest_fitcheck._control.launch import sandbox
from pytest_fitcheck._control.launch.allowed import parse_allowed
from pytest_fitcheck._control.launch.launcher import Launcher
from pytest_fitcheck._core.findings import read_findings


def sandboxed(folder, *command, allow=(), **options):
    """Run a command in a folder. The result also has its ``findings`` and its ``changes``."""
    allowed = parse_allowed(map(str, allow), folder.joinpath)
    with contextlib.closing(Launcher(DEVICES["t4"], 1, allowed)) as launcher:
        words = [*map(str, command)]
        done = subprocess.run(
            words if allowed.everything else sandbox.supervised(words, launcher.folder, allowed),
            cwd=folder,
            env=launcher.environment(os.environ | {"no_proxy": "*"}),
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )
        done.findings = read_findings(launcher.folder)
        done.changes = sandbox.changes(launcher.folder)
    return done


def python(folder, source, *arguments, **options):
    """Run Python code in a sandbox. It has to succeed."""
    done = sandboxed(folder, sys.executable, "-c", source, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def state_of(folder):
    """All that a change to the files below a folder would show in."""

    def described(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink, content

    return {path: described(path) for path in [folder, *folder.rglob("*")]}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_response(200)
        for name, value in {"Content-Length": 4, "ETag": "e1", "X-Repo-Commit": "1" * 40}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"data")

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(tls=None):
    """An HTTP server on loopback that answers "data" to everything, and lists its ``requests``."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests, server.address = [], f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.address}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
