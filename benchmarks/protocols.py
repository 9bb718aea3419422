"""How each source measured its rows, as workloads. See the README beside runs.jsonl."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_fitcheck import Workload

CARDS = {"T4": "t4", "A6000": "a6000", "A100": "a100-80gb", "H200": "h200", "V100": "v100-32gb"}
_PREFILL_CHUNK, _SINGLE_TOKENS = 256, 4


def card_of(row: Mapping[str, Any]) -> str:
    return next(alias for name, alias in CARDS.items() if name in row["gpu"])


def workload_of(row: Mapping[str, Any], folder: Path) -> Workload:
    lora, protocol = row["lora"], row["protocol"]
    # torch-preflight takes bf16 if torch.cuda.is_bf16_supported(), which counts a T4's emulation.
    precision = row["precision"] or "bf16"
    fields: dict[str, Any] = {
        "mode": row["mode"],
        "task": "causal-lm" if "Causal" in row["model_class"] else "feature-extraction",
        "precision": f"{precision}-mixed" if row["precision_mode"] == "autocast" else precision,
        "compute_dtype": row["compute_dtype"] if "quantized" in row["precision_mode"] else None,
        "lora": lora and {"r": lora["r"], "lora_dropout": lora["dropout"]},
        "lora_targets": lora and lora["targets"],
        "step": STEPS.get(protocol),
    }
    copied = ("double_quant", "gradient_checkpointing", "attention", "batch_size", "seq_len")
    fields |= {name: row[name] for name in copied}
    if protocol == "fitcheck-infer":
        fields["seq_len"] += row["new_tokens"]
    return Workload(folder / Path(row["config"]).parent, heal=False, **fields)


def fitcheck_train(model: Any, batch: Any, optimizer: Any) -> None:
    with _efficient_attention_on_expanded_heads():
        optimizer.zero_grad()
        output = model(**batch, use_cache=False)
        output.loss.backward()
        optimizer.step()


def fitcheck_infer(model: Any, batch: Any, optimizer: None) -> None:
    import torch
    from transformers import DynamicCache

    ids, cache = batch["input_ids"], DynamicCache()
    prompt = ids.shape[1] - _SINGLE_TOKENS
    starts = [*range(0, prompt, _PREFILL_CHUNK), *range(prompt, ids.shape[1] + 1)]
    with torch.no_grad():
        for start, end in zip(starts, starts[1:], strict=False):  # noqa: RUF007
            mask = torch.ones_like(ids[:, :end])
            model(ids[:, start:end], attention_mask=mask, past_key_values=cache, logits_to_keep=1)


def vramcalc(model: Any, batch: Any, optimizer: Any) -> None:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        if optimizer is None:
            with torch.no_grad():
                model(**batch, use_cache=True)
            return
        # These rows ran on transformers 4.57, which always builds a mask when there is no cache.
        # That costs the flash kernel. Later releases skip the mask, so it is passed by hand.
        length, masks = batch["input_ids"].shape[1], {}
        if model.config._attn_implementation == "sdpa":
            square = batch["input_ids"].new_ones((1, 1, length, length), dtype=torch.bool)
            masks["attention_mask"] = square.tril_()
            del square
        output = model(**batch, **masks, use_cache=False)
        del masks
        output.loss.backward()
        del output
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def trainer(model: Any, batch: Any, optimizer: Any) -> None:
    """Hugging Face's Trainer with bf16=True: autocast, fp32 logits, and only the loss kept."""
    import torch

    with torch.autocast("cuda", dtype=torch.bfloat16):
        output = model(**batch, use_cache=False)
    logits, loss = output.logits.float(), output.loss
    del output, logits
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


STEPS = {
    "fitcheck-train": fitcheck_train,
    "fitcheck-infer": fitcheck_infer,
    "vramcalc": vramcalc,
    "fms-acceleration": trainer,
    "ftune": trainer,
}


@contextlib.contextmanager
def _efficient_attention_on_expanded_heads() -> Iterator[None]:
    from torch.nn import functional
    from torch.nn.attention import SDPBackend, sdpa_kernel

    attend = functional.scaled_dot_product_attention

    def expanded(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
        if options.pop("enable_gqa", False):
            groups = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return attend(query, key, value, *args, **options)

    patch = mock.patch.object(functional, "scaled_dot_product_attention", expanded)
    with patch, sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        yield
