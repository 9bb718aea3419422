"""A Hub that will not answer, played by a server on loopback."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import TINY_LLAMA

from pytest_fitcheck import Workload, check, profile_model

ANSWERS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound"), "busy": (429, "")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/")[2]
        self.server.asked.append(name)
        if name.startswith("silent"):
            self.server.closing.wait()
            return
        status, code = ANSWERS.get(name, (200, ""))
        if name == "briefly-busy" and self.server.asked.count(name) == 1:
            status = 429
        if name == "pickled" and not self.path.endswith(("/config.json", ".bin")):
            status, code = 404, "EntryNotFound"
        is_deep = "/deep/" in self.path or "1" * 40 in self.path
        config = TINY_LLAMA | ({"num_hidden_layers": 32} if is_deep else {})
        body = json.dumps(config).encode()[: 40 if name == "truncated" else None]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", ("1" if is_deep else "0") * 40)
        self.send_header("ETag", f"{name}{len(body)}")
        self.send_header("Retry-After", "60" if name == "busy" else "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "2")
        yield server
        server.closing.set()
        server.shutdown()


def decide(name):
    return check(Workload(f"org/{name}"), target="t4", timeout=60)


def test_each_fault_is_unknown_with_its_own_message(hub, tmp_path):
    assert decide("good").verdict == "fits"
    (tmp_path / "models--org--unsaved").touch()
    for name, words in {
        "gated": "is gated",
        "missing": "was not found",
        "busy": "rate-limiting",
        "truncated": "config.json is not valid JSON",
        "unsaved": "cannot be saved in the Hub's local cache",
        "silent": "did not answer in time",
        "silent-too": "did not answer in time",
    }.items():
        decision = decide(name)
        assert decision.verdict == "unknown", decision.reason
        assert words in decision.reason
    assert hub.asked.count("busy") == 1
    assert hub.asked.count("silent") == 1
    assert "silent-too" not in hub.asked
    assert decide("good").verdict == "fits"


def test_a_short_rate_limit_is_waited_out(hub):
    assert decide("briefly-busy").verdict == "fits"


def test_an_adapters_base_is_taken_at_its_revision(hub, tmp_path):
    counts = []
    for revision in (None, "deep"):
        settings = {"peft_type": "LORA", "target_modules": ["q_proj"], "revision": revision}
        (folder := tmp_path / f"adapter-{revision}").mkdir()
        text = json.dumps({"base_model_name_or_path": "org/base", **settings})
        (folder / "adapter_config.json").write_text(text)
        counts.append(profile_model(str(folder)).total_parameters)
    assert counts[1] > 2 * counts[0]


def test_a_model_with_no_safetensors_raises_and_asks_for_no_conversion(hub, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    source = """
import transformers.modeling_utils
from pytest_fitcheck import Workload, load

transformers.modeling_utils.auto_conversion = lambda *args, **options: exit("converted")
load(Workload("org/pickled", device="cpu"))
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "FileNotFoundError: org/pickled has no safetensors weights" in done.stderr
