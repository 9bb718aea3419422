"""Measure the time and the RAM in which an unmarked QLoRA test of an 8B model gets its verdict.

The checkpoint has Llama 3.1 8B's shapes, in a sparse file of 16 GB. RAM is the largest sum of the
proportional set sizes of pytest and its descendants, sampled five times a second.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

TEST = """
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

def test_qlora(tmp_path):
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = AutoModelForCausalLM.from_pretrained("model", quantization_config=nf4)
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(prepare_model_for_kbit_training(model), lora)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, 9999, (4, 1024))]
    options = TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=2, bf16=True, report_to=[]
    )
    assert Trainer(model, options, train_dataset=rows).train().training_loss < 3
"""
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}


def write_checkpoint(folder, config):
    """Save a config, and a safetensors file for it whose values are a hole."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, weight in weights.items():
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def main():
    with tempfile.TemporaryDirectory() as name:
        config = LlamaConfig(**SIZES, vocab_size=128256, dtype="bfloat16")
        write_checkpoint(Path(name, "model"), config)
        Path(name, "test_8b.py").write_text(TEST)
        command = [sys.executable, "-m", "pytest", "-q", "--fitcheck-body", "--fitcheck-target=l4"]
        started, most, run = time.monotonic(), 0, psutil.Popen(command, cwd=name)
        while True:
            with contextlib.suppress(psutil.Error):
                family = (run, *run.children(recursive=True))
                most = max(most, sum(each.memory_full_info().pss for each in family))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                run.wait(0.2)
                break
        print(f"{time.monotonic() - started:.0f} s, {most / 2**30:.2f} GiB of RAM")


if __name__ == "__main__":
    main()
