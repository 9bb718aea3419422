"""What a process in a sandbox can reach. Every server and process here is the test's own."""

import socket
import ssl
import subprocess
import sys

import pytest
import trustme
from sandbox_support import python, sandboxed, serving
from support import virtual_gpu

pytestmark = virtual_gpu

CLIENTS = """
import asyncio, importlib, importlib.util, sys, urllib.request
import aiohttp, fsspec, requests
url = sys.argv[1]
httpx = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
session, client = requests.Session(), httpx.Client()  # these keep their connections open

async def with_httpx(method):
    async with httpx.AsyncClient() as client:
        return (await client.request(method, url)).content

async def with_aiohttp(method):
    async with aiohttp.ClientSession() as session, session.request(method, url) as response:
        return await response.read()

for send in [
    lambda method: urllib.request.urlopen(urllib.request.Request(url, method=method)).read(),
    lambda method: session.request(method, url).content,
    lambda method: client.request(method, url).content,
    lambda method: asyncio.run(with_httpx(method)),
    lambda method: asyncio.run(with_aiohttp(method)),
]:
    assert (send("GET"), send("HEAD")) == (b"data", b"")
    try:
        print(send("POST").decode())
    except (OSError, httpx.TransportError, aiohttp.ClientError) as error:
        print(error)
assert fsspec.filesystem("http").cat(url) == b"data"
"""


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch):
    tls = None
    if request.param == "https":
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    with serving(tls) as server:
        yield server


def test_each_client_downloads_and_none_posts(tmp_path, server):
    done = python(tmp_path, CLIENTS, server.url)
    assert done.stdout.count(f"refused an HTTP POST to {server.address}") == 5
    assert set(server.requests) == {"GET /", "HEAD /"}
    assert done.findings.refused == ((server.address, f"an HTTP POST to {server.address}"),)


def test_each_client_posts_to_an_allowed_address(tmp_path, server):
    done = python(tmp_path, CLIENTS, server.url, allow=[f"localhost:{server.server_port}"])
    assert done.stdout.split() == ["data"] * 5
    assert server.requests.count("POST /") == 5


SEND = """
import ast, socket, sys
family, kind, address = ast.literal_eval(sys.argv[1])
for send in (
    lambda client: client.connect(address) or client.send(b"x"),
    lambda client: client.sendto(b"x", 0x20000000 * (kind == 1), address),  # MSG_FASTOPEN
    lambda client: client.sendmsg([b"x"], [], 0x20000000 * (kind == 1), address),
):
    try:
        send(socket.socket(family, kind))
    except OSError:
        pass
"""


@pytest.mark.parametrize(
    "kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"]
)
@pytest.mark.parametrize("place", ["loopback", "file", "abstract"])
def test_another_server_gets_nothing_unless_it_is_allowed(tmp_path, monkeypatch, place, kind):
    monkeypatch.chdir(tmp_path)
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    given = {"loopback": ("127.0.0.1", 0), "file": "s", "abstract": f"\0{tmp_path}"[:100]}[place]
    with socket.socket(family, kind) as server:
        server.bind(given)
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        receive = server.accept if kind == socket.SOCK_STREAM else lambda: server.recv(1)
        address = repr((int(family), int(kind), server.getsockname() if family == 2 else given))
        findings = python(tmp_path, SEND, address).findings
        with pytest.raises(BlockingIOError):
            receive()
        (refusal,) = findings.refused if kind == socket.SOCK_STREAM else findings.aside
        python(tmp_path, SEND, address, allow=[refusal.cure])
        assert receive()


def test_its_own_servers_work_and_a_closed_port_is_no_refusal(tmp_path):
    source = """
import socket, subprocess, sys
for family, address in [(2, ("127.0.0.1", 0)), (2, ("", 0)), (1, "s"), (1, "")]:
    with socket.socket(family) as server, socket.socket(family, socket.SOCK_DGRAM) as mailbox:
        server.bind(address), server.listen(), mailbox.bind(address and address * (3 - family))
        name = server.getsockname()
        client = f"import socket; socket.socket({family}).connect({name!r})"
        subprocess.run([sys.executable, "-c", client], check=True)
        socket.socket(family, socket.SOCK_DGRAM).sendmsg([b"x"], [], 0, mailbox.getsockname())
        assert mailbox.recv(1) == b"x"
    assert socket.socket(family).connect_ex(name)
"""
    findings = python(tmp_path, source).findings
    assert findings.refused == findings.aside == ()


def test_only_its_own_processes_get_signals(tmp_path):
    source = """
import os, signal, subprocess, sys
other = int(sys.argv[1])
os.kill(other, 0)
for send in (os.kill, os.killpg, lambda pid, n: signal.pidfd_send_signal(os.pidfd_open(pid), n)):
    own = subprocess.Popen(["sleep", "100"], start_new_session=True)
    send(own.pid, signal.SIGTERM)
    assert own.wait() == -signal.SIGTERM
    try:
        send(other, signal.SIGTERM)
    except PermissionError:
        print("refused")
"""
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as other:
        try:
            done = python(tmp_path, source, other.pid)
            assert (done.stdout.split(), other.poll()) == (["refused"] * 3, None)
        finally:
            other.kill()
    assert done.findings.refused[0] == ("all", f"a signal to process {other.pid}")


def test_a_hub_file_is_fetched_once_and_stays_as_the_hub_sent_it(tmp_path, monkeypatch):
    source = """
import pathlib, huggingface_hub
for folder in (None, "local"):
    path = pathlib.Path(huggingface_hub.hf_hub_download("org/m", "config.json", local_dir=folder))
    print(path.read_text())
    path.write_text("made up")
"""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    with serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/{tmp_path.parent.name}")
        assert python(tmp_path, source).stdout.split()[0] == "data"
        assert python(tmp_path, source).stdout.split()[0] == "data"
    assert len([each for each in hub.requests if each.startswith("GET") and "config" in each]) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_program_whose_requests_cannot_be_seen_is_refused(tmp_path):
    with serving() as server:
        source = f"import urllib.request; urllib.request.urlopen({server.url!r}, b'x')"
        done = sandboxed(tmp_path, sys.executable, "-I", "-c", source)
    assert (done.returncode, server.requests) == (1, [])
    assert done.findings.refused == ((server.address, f"a connection to {server.address}"),)
