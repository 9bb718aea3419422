"""Detect where a card would run other code than meta tensors do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import nn

from .tracer import Tracer

_RECURRENT = "a card runs recurrent layers in fused kernels"
_FAST_PATH = "a card may take the fast path of torch's attention layers"
_STREAMS = "side streams keep caches of their own"


@contextlib.contextmanager
def reporting_other_code(tracer: Tracer) -> Iterator[None]:
    """Tell the tracer when the step uses recurrent layers, attention fast paths or side streams."""

    def reporting(cause: str, original: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            # torch/nn/modules/transformer.py and activation.py refuse the fast path in training.
            if cause != _FAST_PATH or not getattr(args[0], "training", True):
                tracer.note_difference(cause)
            return original(*args, **kwargs)

        return call

    attention = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
    watched: list[tuple[object, str, str]] = [
        *((layer, "forward", _RECURRENT) for layer in (nn.RNN, nn.LSTM, nn.GRU)),
        *((cell, "forward", _RECURRENT) for cell in (nn.LSTMCell, nn.GRUCell)),
        *((layer, "forward", _FAST_PATH) for layer in attention),
        (torch.cuda.Stream, "__new__", _STREAMS),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, cause in watched:
            stack.enter_context(
                mock.patch.object(owner, name, reporting(cause, getattr(owner, name)))
            )
        yield
