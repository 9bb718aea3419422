"""Turning ``seq_len="p95"`` or ``"max"`` into a number."""

from __future__ import annotations

from .._core.device import Device
from .._core.errors import InvalidInput, Undecidable
from .._core.result import DECLARED, Outcome, Result
from .._core.workload import Workload
from .._datasets.api import profile_dataset
from .._simulator import simulated


def dataset_length(workload: Workload, device: Device) -> Result:
    """Return a result whose ``defaults`` hold the length, cut to what the model takes."""
    limit, notes = None, []
    if workload.model is not None:
        survey = simulated.profile(workload.replace(seq_len=None, batch_size=1, lora=False), device)
        if survey.model is None:
            return survey
        limit = survey.model.max_seq_len
        if limit and workload.mode == "generate" and "seq2seq" not in (survey.model.task or ""):
            limit = max(limit - workload.new_tokens + 1, 1)
    tokenizer = getattr(workload.model, "name_or_path", workload.model)
    try:
        try:
            named = tokenizer if tokenizer and isinstance(tokenizer, str) else None
            found = profile_dataset(
                workload.dataset, tokenizer=named, text_field=workload.text_field
            )
        except Undecidable as error:
            if error.transient:  # an estimate must not decide what the Hub would have told
                return Result(
                    outcome=Outcome.UNKNOWN, source=DECLARED, message=str(error), transient=True
                )
            found = profile_dataset(workload.dataset, text_field=workload.text_field)
    except InvalidInput as error:
        return Result(outcome=Outcome.INVALID, source=DECLARED, message=str(error))
    length = max(found.p95_tokens if workload.seq_len == "p95" else found.max_tokens, 1)
    how = "estimated, with no tokenizer" if found.estimated else "by the model's tokenizer"
    notes.append(f"the dataset's {workload.seq_len} length is {length} tokens ({how})")
    if limit is not None and length > limit:
        notes.append(f"rows have to be truncated to the {limit} tokens that the model takes")
    return Result(
        outcome=Outcome.OK,
        source=DECLARED,
        defaults={"seq_len": min(length, limit or length)},
        notes=tuple(notes),
    )
