"""Making a batch of random inputs in the shapes that a model takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._core.errors import InvalidInput, Undecidable
from ..._core.fields import QUANTIZED
from ..._core.workload import Workload, training
from .. import torch_compat as compat
from ..checkpoints.config import text_config
from ..checkpoints.images import USUAL_SIDE, height_and_width
from ..models.model_profile import config_of, unwrapped
from ..models.precision import weight_dtype
from .diffusion import denoising_inputs
from .images import add_image

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_AUDIO_SAMPLES = 16_000 * 10  # ten seconds at the usual rate
_ASSUMED_SIZE = f"images are taken to be {USUAL_SIDE} x {USUAL_SIDE} pixels; image_size sets that"
_PER_SEQUENCE_TASKS = ("sequence-classification", "image-classification", "audio-classification")


class InputSpec:
    """Hold what is needed to make inputs for a model, without keeping the model alive."""

    def __init__(self, model: nn.Module) -> None:
        inner = unwrapped(model)
        self.config = config_of(inner)
        self.main = str(getattr(inner, "main_input_name", "input_ids"))
        self.arguments = set(inspect.signature(inner.forward).parameters)
        self.name = type(inner).__name__
        self.shifts_labels = _shifts_labels(inner)
        library = type(inner).__module__.partition(".")[0]
        self.timm_shape = getattr(inner, "pretrained_cfg", {}).get("input_size")
        """The channels, height and width that a timm model was trained on."""
        self.diffusers_config = getattr(inner, "config", None) if library == "diffusers" else None


def _shifts_labels(model: nn.Module) -> bool:
    """Return false for a decoder, such as BART's, that takes its labels shifted already.

    transformers has no setting for this, so read it from ``forward``: only those decoders call
    ``CrossEntropyLoss`` themselves and mention no shift.
    """
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if code is None or not type(model).__module__.startswith("transformers."):
        return True
    names = " ".join((*code.co_names, *code.co_varnames))
    return "CrossEntropyLoss" not in names or "shift" in names or "loss_function" in names


def make_batch(
    workload: Workload, spec: InputSpec | None, device: torch.device, notes: list[str] | None = None
) -> Any:
    """Return one micro-batch on ``device``, from the workload's ``inputs`` function or at random.

    The workload's defaults must be filled in. Sizes that are assumed are added to ``notes``. Raise
    ``InvalidInput`` or ``Undecidable`` if there is no such function and the inputs are not known.
    """
    if workload.inputs:
        batch = workload.inputs(workload, device)
        if batch is None:
            raise InvalidInput(f"{workload.inputs.__name__}() returned None, not a dict of inputs")
        return _to_device(batch, device)
    if spec is None:
        raise InvalidInput("there is no model to make a batch for; give the mark a model or inputs")
    maker = _BatchMaker(workload, spec, device, [] if notes is None else notes)
    if spec.timm_shape or spec.diffusers_config:
        return maker.other_inputs()
    if spec.config is None:
        if workload.step:
            return {}
        raise InvalidInput(
            f"there is no telling what {spec.name} takes; add inputs=, a function "
            "(workload, device) -> dict"
        )
    batch = maker.inputs()
    return batch | maker.targets(batch)


def _to_device(batch: object, device: torch.device) -> object:
    if hasattr(batch, "data") and isinstance(batch.data, dict):  # a tokenizer's BatchEncoding
        batch = batch.data
    return compat.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


class _BatchMaker:
    """Make random inputs and labels for a library's model, sized by its config."""

    def __init__(
        self, workload: Workload, spec: InputSpec, device: torch.device, notes: list[str]
    ) -> None:
        self._workload, self._spec, self._device, self._notes = workload, spec, device, notes
        self._config: PretrainedConfig = spec.config
        self._rows, self._length = workload.batch_size, workload.seq_len or 1

    def other_inputs(self) -> Mapping[str, object]:
        """Return what a timm or a diffusers model reads."""
        spec, size = self._spec, self._workload.image_size
        if spec.diffusers_config:
            return denoising_inputs(
                spec.diffusers_config, spec.arguments, size, self._length, self._noise, self._notes
            )
        assert spec.timm_shape is not None
        return {"x": self._noise(spec.timm_shape[0], *height_and_width(size or spec.timm_shape))}

    def inputs(self) -> dict[str, Any]:
        """Return the images, audio or token ids that a transformers model reads."""
        main, config = self._spec.main, self._config
        classifies_images = self._workload.task == "image-classification"
        if main == "pixel_values" or (
            classifies_images and "input_ids" not in self._spec.arguments
        ):
            return self._images(config, main if main in self._spec.arguments else "pixel_values")
        if main in ("input_values", "input_features"):
            return {main: self._audio(config)}
        if "input_ids" not in self._spec.arguments and main != "input_ids":
            raise Undecidable(f"there is no default for the input {main}; give the mark inputs=")
        batch = {"input_ids": self._tokens(self._length)}
        if self._workload.mode == "generate":
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        vision = getattr(config, "vision_config", None)
        size = self._workload.image_size
        if vision is not None and "pixel_values" in self._spec.arguments:
            batch |= add_image(config, self._spec.arguments, batch["input_ids"], self._noise, size)
        if "image_grid_thw" in batch and size is None:
            self._notes.append(_ASSUMED_SIZE)
        elif "image_grid_thw" not in batch and size is not None:
            cause = "takes images of one size" if "pixel_values" in batch else "got no image"
            self._notes.append(f"image_size plays no part, since the model {cause}")
        return batch

    def targets(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return labels for training, or the decoder's input where no labels supply it."""
        task, arguments = self._workload.task, self._spec.arguments
        has_decoder = getattr(self._config, "is_encoder_decoder", False)
        if not training(self._workload) or task in ("feature-extraction", None):
            needed = has_decoder and "decoder_input_ids" in arguments
            if needed and self._workload.mode != "generate" and task not in _PER_SEQUENCE_TASKS:
                return {"decoder_input_ids": self._tokens(self._length)}
            return {}
        if task == "question-answering":
            ends = ("start_positions", "end_positions")
            return {name: self._integers(0, self._length, self._rows) for name in ends}
        labels = getattr(self._config, "num_labels", 2)
        if task in _PER_SEQUENCE_TASKS:
            if labels > 1:
                return {"labels": self._integers(0, labels, self._rows)}
            return {"labels": self._noise()}  # a single label means regression
        if task == "token-classification":
            return {"labels": self._integers(0, labels, self._rows, self._length)}
        if not has_decoder and "input_ids" in batch:
            return {"labels": batch["input_ids"]}
        return {"labels": self._tokens(self._length)}

    def _tokens(self, length: int) -> torch.Tensor:
        """Return ids from the middle of the vocabulary, away from the special ones at its ends."""
        settings = text_config(self._config)
        sizes = [getattr(settings, name, None) for name in ("vocab_size", "src_vocab_size")]
        size = min(filter(None, sizes), default=100)
        ids = self._integers(size // 4, max(size // 2, size // 4 + 1), self._rows, length)
        end = getattr(settings, "eos_token_id", None)
        if self._workload.task == "sequence-classification" and isinstance(end, int) and end < size:
            ids[:, -1] = end  # BART and T5 classify from the end token
        return ids

    def _images(self, config: PretrainedConfig, name: str) -> dict[str, object]:
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        own, asked = getattr(config, "image_size", None), self._workload.image_size
        if not (own or asked):
            self._notes.append(_ASSUMED_SIZE)
        frames = [config.num_frames] if self._is_video(config) else []
        shape = (*frames, getattr(config, "num_channels", 3), *height_and_width(asked or own))
        batch: dict[str, object] = {name: self._noise(*shape)}
        resized = own and asked and height_and_width(own) != height_and_width(asked)
        if resized and "interpolate_pos_encoding" in self._spec.arguments:
            batch["interpolate_pos_encoding"] = True  # else the model refuses another size
        return batch

    def _is_video(self, config: PretrainedConfig) -> bool:
        return hasattr(config, "num_frames") and self._workload.task != "image-classification"

    def _audio(self, config: PretrainedConfig) -> torch.Tensor:
        bins = getattr(config, "num_mel_bins", None)
        if bins and self._spec.main == "input_values":
            return self._noise(config.max_length, bins)
        if bins and hasattr(config, "max_source_positions"):
            return self._noise(bins, 2 * config.max_source_positions)  # convolutions halve it
        self._notes.append("the audio is taken to be 10 seconds long; inputs= gives another length")
        if self._spec.main == "input_values":
            return self._noise(_AUDIO_SAMPLES)
        widths = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
        inner = getattr(config, "encoder_config", config)
        width = next(filter(None, (getattr(inner, name, None) for name in widths)), 80)
        return self._noise(_AUDIO_SAMPLES // 160, width)  # a frame every 10 ms

    def _integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, device=self._device)

    def _noise(self, *shape: int) -> torch.Tensor:
        """Return a random tensor of ``shape`` for each row, in the dtype of the weights."""
        # peft's preparation for training widens every weight that is not quantized.
        widened = training(self._workload) and self._workload.precision in QUANTIZED
        dtype = torch.float32 if widened else weight_dtype(self._workload)
        return torch.randn(self._rows, *shape, dtype=dtype, device=self._device)
