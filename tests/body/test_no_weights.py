"""Bodies that load and save checkpoints. A server on loopback plays the Hub."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import TINY_LLAMA, virtual_gpu
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = virtual_gpu
COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        found = re.match(r"/org/(\w+)/resolve/\w+/([^?]+)", self.path)
        path = self.server.folder.joinpath(*found.groups()) if found else None
        exists = bool(path and path.is_file())
        body = path.read_bytes() if exists else b""
        if listing := re.match(r"/api/models/org/(\w+)(/tree)?", self.path):
            files = [
                {"type": "file", "path": p.name, "rfilename": p.name, "size": 1, "oid": "0"}
                for p in (self.server.folder / listing[1]).iterdir()
            ]
            info = {"id": listing[1], "sha": COMMIT, "siblings": files}
            exists, body = True, json.dumps(files if listing[2] else info).encode()
        if part := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(part[1]) : int(part[2]) + 1]
        self.send_response(404 if not exists else 206 if part else 200)
        self.send_header("X-Error-Code", "" if exists else "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", re.sub(r"\W", "-", str(path))[-60:])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
            self.server.weight_bytes += len(body) * self.path.endswith(".safetensors")

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY_LLAMA | sizes))
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="9MB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.weight_bytes = tmp_path, 0
        server.model_bytes = sum(each.nbytes for each in model.parameters())
        model.name_or_path = "org/whole"
        adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()


LOADS = """
import pytest, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

load = AutoModelForCausalLM.from_pretrained
NF4 = BitsAndBytesConfig(load_in_4bit=True)

def test_cpu_then_cuda():
    load("org/whole").cuda()

def test_sharded():
    load("org/sharded", device_map="auto")

def test_saved_and_reloaded():
    load("org/whole", device_map=0).save_pretrained("saved")
    torch.save(load("saved").state_dict(), "kept.pt")
    torch.load("kept.pt", map_location="cuda")

def test_adapter():
    AutoPeftModelForCausalLM.from_pretrained("org/adapter").cuda()

def test_quantized_and_reloaded(tmp_path):
    load("org/whole", quantization_config=NF4).save_pretrained(tmp_path)
    model = load(tmp_path)
    model(torch.ones(1, 4, dtype=torch.long, device="cuda"))

def test_offline_with_what_an_earlier_test_fetched(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    load("org/sharded", local_files_only=True).cuda()
    load("org/whole", local_files_only=True)

def test_generation():
    model = load("org/whole", device_map=0)
    tokens = model.generate(torch.ones(1, 4, dtype=torch.long, device="cuda"), max_new_tokens=9)
    assert tokens.shape[1] <= 13
    torch.empty(tokens.shape[1] * 2**28, device="cuda")
    model.generate(tokens, max_new_tokens=3, num_beams=2)
"""


def test_no_weights_are_fetched_and_nothing_hollow_is_left(run, hub, pytester, tmp_path):
    torch.save(torch.ones(1), pytester.path / "kept.pt")
    done = run("--fitcheck-body", "--fitcheck-target=t4", source=LOADS)
    assert done.verdicts == ["fits"] * 7, done.out
    peaks = [case["peak_allocated_bytes"] for case in done.cases]
    assert peaks[:4] == pytest.approx([hub.model_bytes] * 4, rel=0.06)
    assert peaks[6] // 2**30 == 13
    assert "it ran to its limit of tokens" in json.dumps(done.cases[6]["notes"])
    assert 0 < hub.weight_bytes < 20_000
    assert [path.name for path in (tmp_path / "cache").rglob("*.safetensors")] == []
    assert not (pytester.path / "saved").exists()
    assert torch.load(pytester.path / "kept.pt").tolist() == [1]
