"""Turning ``seq_len="p95"`` or ``"max"`` into a number."""

from __future__ import annotations

from .._core.device import Device
from .._core.errors import InvalidInput, Undecidable
from .._core.recording import Ending, Recording
from .._core.workload import Workload
from .._ml.checkpoints.files import base_of
from .._ml.datasets.api import profile_dataset
from .._ml.datasets.summary import DatasetProfile
from .simulator import simulated


def dataset_length(workload: Workload, device: Device) -> Recording:
    """Return a recording whose ``defaults`` hold the length, cut to what the model takes."""
    limit, notes = None, []
    if workload.model is not None:
        survey = simulated.profile(workload.replace(seq_len=None, batch_size=1, lora=False), device)
        if survey.model is None:
            return survey
        limit = survey.model.max_seq_len
        if limit and workload.mode == "generate" and "seq2seq" not in (survey.model.task or ""):
            limit = max(limit - workload.new_tokens + 1, 1)
    try:
        found = _profile(workload)
    except Undecidable as error:  # an estimate must not decide what the Hub would have told
        return Recording(ending=Ending.RAISED, message=str(error), transient=True)
    except InvalidInput as error:
        return Recording(ending=Ending.MISTAKEN, message=str(error))
    length = max(found.p95_tokens if workload.seq_len == "p95" else found.max_tokens, 1)
    how = "estimated, with no tokenizer" if found.estimated else "by the model's tokenizer"
    how = "by its own token ids" if found.format == "tokenized" else how
    notes += [f"the dataset's {workload.seq_len} length is {length} tokens ({how})", *found.notes]
    if limit is not None and length > limit:
        notes.append(f"rows have to be truncated to the {limit} tokens that the model takes")
    return Recording(
        ending=Ending.COMPLETED,
        defaults={"seq_len": min(length, limit or length)},
        notes=tuple(notes),
    )


def _profile(workload: Workload) -> DatasetProfile:
    """Count with the model's tokenizer, or else its base model's, or else estimate."""
    name = getattr(workload.model, "name_or_path", workload.model)
    names = [name] if name and isinstance(name, str) else []
    names += [base_of(workload.model)] if isinstance(workload.model, str) else []
    for tokenizer in dict.fromkeys(names):
        try:
            return profile_dataset(
                workload.dataset, tokenizer=tokenizer, text_field=workload.text_field
            )
        except Undecidable as error:
            if error.transient:
                raise
    return profile_dataset(workload.dataset, text_field=workload.text_field)
