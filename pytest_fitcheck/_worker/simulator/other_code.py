"""Detect where a card would run other code than meta tensors do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from ..._core import patches
from .tracer import Tracer

_RECURRENT = "a card runs recurrent layers in fused kernels"
_FAST_PATH = "a card may take the fast path of torch's attention layers"
_STREAMS = "side streams keep caches of their own"
_RECURRENT_LAYERS = ("RNN", "LSTM", "GRU", "LSTMCell", "GRUCell")
_ATTENTION_LAYERS = ("MultiheadAttention", "TransformerEncoder", "TransformerEncoderLayer")
_CAUSES = {
    **{f"torch:nn.{layer}.forward": _RECURRENT for layer in _RECURRENT_LAYERS},
    **{f"torch:nn.{layer}.forward": _FAST_PATH for layer in _ATTENTION_LAYERS},
    "torch:cuda.Stream.__new__": _STREAMS,
}


@contextlib.contextmanager
def reporting_other_code(tracer: Tracer) -> Iterator[None]:
    """Tell the tracer when the step uses recurrent layers, attention fast paths or side streams."""

    def call(
        cause: str, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        # torch/nn/modules/transformer.py and activation.py refuse the fast path in training.
        if cause != _FAST_PATH or not getattr(args[0], "training", True):
            tracer.note_difference(cause)
        return original(*args, **kwargs)

    replacements = {
        target: patches.around(target, functools.partial(call, cause))
        for target, cause in _CAUSES.items()
    }
    with patches.patched(replacements):
        yield
