"""Time a small Llama's training step on the virtual GPU, beside the same step on the CPU.

    python benchmarks/small_step.py

They take turns, each in a process of its own with one thread, and the least times count. By default
``run`` also follows what holds each allocation, as a body's dry run does. With --plain it does not.
"""

import os
import subprocess
import sys
import time

ROUNDS, STEPS = 3, 15
# Its width, and the tokens in each of four rows. Every tensor of both is computed.
SHAPES = [(64, 32), (128, 64)]


def step_seconds(device, width=64, tokens=32):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2}
    config = LlamaConfig(**shape, num_attention_heads=4, vocab_size=1000)
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    ids, times = torch.randint(1000, (4, tokens)).to(device), []
    for _ in range(STEPS):
        started = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    virtually = [sys.executable, "-m", "pytest_fitcheck", "run", "--target", "l4"]
    ways = {"cpu": [], "default": [*virtually, "--"], "--plain": [*virtually, "--plain", "--"]}
    least = {}  # by way, for each shape
    for _ in range(ROUNDS):
        for way, start in ways.items():
            command = [*start, sys.executable, __file__, "cuda" if start else "cpu"]
            environ = os.environ | {"OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, env=environ, capture_output=True, check=True)
            times = list(map(float, done.stdout.split()))
            least[way] = list(map(min, times, least.get(way, times)))
    for shape, real, default, plain in zip(SHAPES, *least.values(), strict=True):
        ratios = f"{default / real:.2f} times as long, and {plain / real:.2f} with --plain"
        print(f"{shape}: CPU {real * 1000:.1f} ms, virtual GPU {ratios}")


if __name__ == "__main__":
    print(*(step_seconds(sys.argv[1], *each) for each in SHAPES)) if sys.argv[1:] else main()
