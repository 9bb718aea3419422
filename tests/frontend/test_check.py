"""``python -m pytest_fitcheck check``."""

import json
import subprocess
import sys

import pytest

from pytest_fitcheck.__main__ import main


def test_it_prints_each_cards_answer_and_a_mark_to_paste(llama_8b):
    command = [sys.executable, "-m", "pytest_fitcheck", "check", llama_8b, "--target", "t4,l4"]
    options = ["--lora", "16", "--seq-len", "256", "--gradient-checkpointing", "--probe=simulate"]
    options += ["--lora-targets", "q_proj,k_proj"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    small, large = done.stdout.split("\n\n")
    assert (done.returncode, small.split()[:2], large.split()[:2]) == (
        1,
        ["t4:", "TOO_BIG"],
        ["l4:", "FITS"],
    )
    assert "the peak holds 15.0 GiB weights" in large
    assert "requested" in small
    mark = eval(large.splitlines()[-1].strip("@ "))
    fields = {"seq_len": 256, "lora": 16, "gradient_checkpointing": True}
    assert mark.kwargs == {"model": llama_8b, "lora_targets": ["q_proj", "k_proj"], **fields}


def test_json_has_a_decision_for_each_card(tiny, capsys):
    assert main(["check", tiny, "--target", "t4", "--target", "2xl4", "--json"]) == 0
    decisions = json.loads(capsys.readouterr().out)
    assert [(d["target"], d["verdict"]) for d in decisions] == [("t4", "fits"), ("2xl4", "fits")]


@pytest.mark.parametrize(
    ("arguments", "suggested"),
    [
        (["--target", "a100-80g"], "a100-80gb"),
        (["--batchsize", "2"], "--batch-size"),
        (["--precision", "bf61"], "bf16"),
        (["--mode", "trian"], "train"),
    ],
)
def test_a_mistyped_word_is_a_usage_error(tiny, capsys, arguments, suggested):
    with pytest.raises(SystemExit, match="2"):
        main(["check", tiny, *arguments])
    assert f"did you mean {suggested!r}" in capsys.readouterr().err
