"""Calls allocate and raise the same on cards that agree in the facts which those calls log."""

import itertools
import json
import subprocess
import sys

from support import virtual_gpu

from pytest_fitcheck._control.body_states import fact_of
from pytest_fitcheck._core.hardware.catalogue import catalogue, parse_target

pytestmark = virtual_gpu
CARDS = ("t4", "l4", "a100-80gb", "h100")
CALLS = """
import itertools, json, os, pathlib, warnings
import torch
from torch.nn import functional
from pytest_fitcheck._ml import torch_compat as compat
from pytest_fitcheck._virtual import recorder

def attend(dtype, width, tokens, offset, is_masked, dropout):
    whole = torch.empty(3 * 8 * tokens * width + offset, dtype=dtype, device="cuda")
    inputs = whole.requires_grad_()[offset:].view(3, 2, 4, tokens, width)
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device="cuda") if is_masked else None
    return functional.scaled_dot_product_attention(*inputs, mask, dropout)

def convolve(dtype, groups, size):
    layers = [torch.nn.Conv2d(8, 8, size, groups=groups), torch.nn.BatchNorm2d(8)]
    net = torch.nn.Sequential(*layers, torch.nn.ConvTranspose2d(8, 4, 2)).to("cuda", dtype)
    return net(torch.empty(2, 8, 12, 12, dtype=dtype, device="cuda"))

def multiply(dtype):
    matrix = torch.empty(64, 64, dtype=dtype, device="cuda", requires_grad=True)
    return functional.linear(matrix, matrix, matrix[0])

def embed(rows, width):
    net = torch.nn.Sequential(torch.nn.Embedding(9, width), torch.nn.LayerNorm(width)).cuda()
    return functional.logsigmoid(net(torch.empty(rows, dtype=torch.long, device="cuda")))

def observed(call):
    with recorder.recording(recorder.Recorder(pathlib.Path(os.environ["FITCHECK_VIRTUAL_GPU"]))):
        compat.drop_blas_workspaces(torch.cuda)
        compat.record_allocations(torch.cuda, 10_000)
        try:
            error = call()
        except RuntimeError as raised:
            error = str(raised)
        sizes = [e[2] for e in compat.allocator_histories(torch.cuda)[0] if e[0] == "alloc"]
        found = recorder.current.findings()
        return [[*found.used, *found.asked], [error, sizes]]

def backward(function, arguments):
    result = function(*arguments)
    result.backward(torch.empty_like(result))

warnings.simplefilter("ignore")
torch.cuda.init()
TYPES, results = (torch.float32, torch.float16, torch.bfloat16), {}
for function, *choices in [
    (attend, TYPES, (6, 8, 64, 128), (9, 256, 700), (0, 1), (False, True), (0.0, 0.1)),
    (convolve, TYPES, (1, 8), (1, 3)),
    (multiply, TYPES),
    (embed, (9, 3072, 3073, 65536, 70000), (8, 1024)),
]:
    for arguments in itertools.product(*choices):
        name = f"{function.__name__}{arguments}"
        results[name] = observed(lambda: backward(function, arguments))
        with torch.no_grad():
            results[f"{name} forward"] = observed(lambda: function(*arguments).numel())
print(json.dumps(results))
"""


def observed_on(card):
    command = [sys.executable, "-m", "pytest_fitcheck", "run", "--plain", f"--target={card}", "--"]
    done = subprocess.run([*command, sys.executable, "-c", CALLS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_cards_that_agree_in_a_calls_facts_allocate_the_same():
    observed = {card: observed_on(card) for card in CARDS}
    targets = {card: parse_target(card, catalogue(())) for card in CARDS}
    shared, wrong = set(), []
    for one, other in itertools.permutations(CARDS, 2):
        for call, (facts, result) in observed[one].items():
            if all(fact_of(fact, targets[one]) == fact_of(fact, targets[other]) for fact in facts):
                shared.add((call, one, other))
                wrong += [(call, one, other)] if observed[other][call][1] != result else []
    assert wrong == []
    assert ("attend(torch.float32, 64, 256, 0, True, 0.1)", "t4", "h100") in shared
    assert ("attend(torch.bfloat16, 8, 256, 0, False, 0.0) forward", "l4", "a100-80gb") in shared
    assert ("embed(3072, 8)", "t4", "h100") in shared
    assert ("convolve(torch.float32, 1, 3) forward", "t4", "l4") in shared
