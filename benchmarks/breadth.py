"""How many of transformers' model types get a verdict: python benchmarks/breadth.py [TYPE ...]

Each type takes two training steps from its default config. One that gets no verdict is left out
of the count only if plain transformers cannot run it either.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from pytest_fitcheck import Workload
from pytest_fitcheck._control.checker import CheckerSettings, make_checker
from pytest_fitcheck._core.errors import one_line
from pytest_fitcheck._core.fields import TASKS

TYPES = {
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_TOO_LARGE_TO_TRY = 8 * 10**9


def plain_failure(name: str, task: str) -> str | None:
    """Why transformers alone cannot take a forward pass with labels on the CPU, if it cannot."""
    try:
        config = transformers.AutoConfig.for_model(name)
        with torch.device("meta"):
            model = getattr(transformers, TASKS[task]).from_config(config)
        if model.num_parameters() > _TOO_LARGE_TO_TRY:
            # Only shapes can be tried. What the meta device itself refuses proves nothing.
            with contextlib.suppress(RuntimeError), torch.device("meta"):
                model(**_plain_inputs(config, task), use_cache=False)
            return None
        model.to_empty(device="cpu")  # pages that are only read take no RAM
        for buffer in model.buffers():
            buffer.zero_()
        with torch.no_grad():
            model(
                **_plain_inputs(config, task), **({} if "image" in task else {"use_cache": False})
            )
    except Exception as error:
        return one_line(error, 110)
    return None


def _plain_inputs(config: Any, task: str) -> dict[str, torch.Tensor]:
    if task != "image-classification":
        ids = torch.full((1, 32), 5)
        return {"input_ids": ids, "labels": ids}
    side = getattr(config, "image_size", None) or 224
    shape = tuple(side)[-2:] if isinstance(side, list | tuple) else (side, side)
    pixels = torch.zeros(1, getattr(config, "num_channels", 3), *shape)
    return {"pixel_values": pixels, "labels": torch.tensor([0])}


def main(only: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    checker = make_checker(CheckerSettings(timeout=120))
    target, tally = checker.machine.named_target("h200"), Counter[tuple[str, str]]()
    for task, names in TYPES.items():
        for name in (name for name in names if not only or name in only):
            try:
                config = transformers.AutoConfig.for_model(name)
                workload = Workload(config, task=task, mode="train", batch_size=2, seq_len=32)
                result = checker.probe(workload, target)
                cause = None if result.outcome in ("ok", "oom") else result.message
            except Exception as error:
                cause = one_line(error)
            kind = (
                "verdict" if cause is None else "broken" if plain_failure(name, task) else "missed"
            )
            tally[task, kind] += 1
            if cause:
                print(f"{kind:<7}{task} {name}: {cause[:150]}", flush=True)
    checker.prober.close()
    for title, tasks in [*((task, [task]) for task in TYPES), ("all", list(TYPES))]:
        got, missed, broken = (
            sum(tally[t, k] for t in tasks) for k in ("verdict", "missed", "broken")
        )
        if got + missed:
            share = got / (got + missed)
            print(
                f"{title}: {got} of {got + missed} ({share:.1%}); {broken} more cannot run at all"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
