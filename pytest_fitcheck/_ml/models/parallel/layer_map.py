"""Choosing a card for each layer within one process, as ``device_map="auto"`` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import torch
import transformers
from torch import nn

from ...._core.device import Device
from ...._core.errors import DoesNotFit
from ...._core.units import format_size
from ...._core.workload import Workload
from ... import torch_compat as compat
from ..libraries import require
from ..model_profile import blocks


class Spills(DoesNotFit):
    """Some layers would go to the CPU or the disk."""

    bytes_per_card = 0
    """What each card would hold if the weights could be cut anywhere."""


def mapped_cards(workload: Workload) -> range:
    """Return the indices of the cards that a dry run spreads its layers over, if it does."""
    return range(workload.gpus or 1 if workload.parallel == "device_map" else 0)


def usable_bytes(card: Device) -> int:
    """Return what accelerate's ``get_max_memory`` finds free on an idle card."""
    return (card.total_bytes or 0) - card.context_bytes


class LayerMap:
    """The card of each module and parameter, among cards that have ``room`` bytes each."""

    def __init__(self, cards: Sequence[int], room: int) -> None:
        self.cards = cards
        self.max_memory = dict.fromkeys(cards, room)
        self.by_name: dict[str, int] = {}

    def plan(self, model: nn.Module, packed: Mapping[str, int], share: float = 1.0) -> None:
        """Fill the map in, or raise ``Spills``.

        ``packed`` has the bytes of the weights that are to be quantized, and ``share`` is the part
        of each card that their quantizer lets weights take.
        """
        accelerate = require("accelerate", 'parallel="device_map"')
        of_transformers = compat.transformers_device_map()

        def element_bytes(_: nn.Module, name: str, weight: torch.Tensor) -> float:
            return packed[name] / weight.numel() if name in packed else weight.element_size()

        def with_share(sizes: Mapping[int, int]) -> dict[int, float]:
            return {card: size * share for card, size in sizes.items()}

        if of_transformers and isinstance(model, transformers.PreTrainedModel):
            quantizer = SimpleNamespace(
                param_element_size=element_bytes,
                adjust_max_memory=with_share,
                validate_environment=lambda **options: None,
            )
            found = of_transformers(model, "auto", dict(self.max_memory), quantizer)
        else:
            whole = getattr(model, "_no_split_modules", None)
            narrow = {True: accelerate.utils.CustomDtype.INT4, False: torch.int8}
            options = {
                "no_split_module_classes": list(whole or {type(b).__name__ for b in blocks(model)}),
                "special_dtypes": {
                    name: narrow[element_bytes(model, name, model.get_parameter(name)) < 1]
                    for name in packed
                },
            }
            even = accelerate.utils.get_balanced_memory(model, dict(self.max_memory), **options)
            found = accelerate.infer_auto_device_map(model, with_share(even), **options)
        weights = sum(packed.get(name, p.nbytes) for name, p in model.named_parameters())
        self.accept(found, weights)

    def accept(self, found: Mapping[str, int | str], weights: int) -> None:
        """Take a map that a library made for ``weights`` bytes, or raise ``Spills``."""
        if spilled := [name for name, place in found.items() if place in ("cpu", "disk")]:
            error = Spills(
                f"{format_size(weights)} of weights do not fit {len(self.cards)} such cards, where "
                "layers stay whole and room is kept for the largest, so "
                f"{spilled[0] or 'the model'} and what follows would go to the CPU"
            )
            error.bytes_per_card = weights // len(self.cards)
            raise error
        self.by_name = {name: card for name, card in found.items() if isinstance(card, int)}

    def card_of(self, name: str) -> int:
        """Return the card of the module or parameter with this name, or else the first card."""
        while name and name not in self.by_name:
            name = name.rpartition(".")[0]
        return self.by_name.get(name, self.cards[0])
