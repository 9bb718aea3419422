"""A Hub that will not answer, played by a server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pytest_fitcheck import Workload, check

ANSWERS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound"), "busy": (429, "")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = next((a for name, a in ANSWERS.items() if name in self.path), (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def test_each_refusal_is_unknown_with_its_own_message(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        decisions = [check(Workload(f"org/{name}"), target="t4", timeout=20) for name in ANSWERS]
        server.shutdown()
    assert [decision.verdict for decision in decisions] == ["unknown"] * 3
    for decision, words in zip(
        decisions, ["is gated", "was not found", "rate-limiting"], strict=True
    ):
        assert words in decision.reason
