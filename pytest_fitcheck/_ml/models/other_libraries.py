"""Building the models of timm and diffusers, each by its own library."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from ..._core.errors import InvalidInput, Undecidable
from ..checkpoints.files import CONFIG, DENOISERS, PIPELINE, JsonFile, folder_of, read_file
from .libraries import require


@dataclasses.dataclass(frozen=True)
class OtherModel:
    """A model that a timm or a diffusers config describes. ``other_model`` makes it."""

    file: JsonFile
    part: str | None = None
    """The folder within a pipeline that holds the model."""
    note: str | None = None

    @property
    def is_timm(self) -> bool:
        return "_class_name" not in self.file.values

    def construct(self, dtype: torch.dtype, size: tuple[int, int] | None) -> nn.Module:
        """Return the model with random weights. One with a fixed input is built for ``size``."""
        values: dict[str, Any] = self.file.values
        if not self.is_timm:
            if values.get("quantization_config"):
                raise Undecidable("a diffusers checkpoint that is stored quantized is not modelled")
            built: nn.Module = self._diffusers_class().from_config(values)
            return nn.Module.to(built, dtype)
        timm, name = require("timm", "a timm model"), values["architecture"]
        if not timm.is_model(name):
            raise Undecidable(f"timm {timm.__version__} has no architecture {name!r}")
        # As _parse_model_cfg in timm's models/_hub.py. Older configs have one level.
        known = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
        stated = {**values.get("pretrained_cfg", values), **values}
        settings = {key: value for key, value in stated.items() if key in known}
        options = dict(values.get("model_args") or {})
        if size and settings.get("fixed_input_size"):
            options["img_size"] = size
        model: nn.Module = timm.create_model(name, pretrained_cfg_overlay=settings, **options)
        return model.to(dtype)

    def load(self, dtype: torch.dtype, size: tuple[int, int] | None) -> nn.Module:
        """Return the model on the host, with its safetensors weights, or raise ``OSError``."""
        source = folder_of(self.file.model)
        if not self.is_timm:
            loaded: nn.Module = self._diffusers_class().from_pretrained(
                source, subfolder=self.part, torch_dtype=dtype, use_safetensors=True
            )
            return loaded
        model = self.construct(dtype, size)
        weights = load_file(cached_file(source, SAFE_WEIGHTS_NAME))
        if size and (resize := getattr(inspect.getmodule(model), "checkpoint_filter_fn", None)):
            weights = resize(weights, model)  # it fits the table of positions to the size
        model.load_state_dict(weights)
        return model

    def _diffusers_class(self) -> Any:
        diffusers, name = require("diffusers", "a diffusers model"), self.file.values["_class_name"]
        cls = getattr(diffusers, str(name), None)
        if cls is None:
            raise Undecidable(f"diffusers {diffusers.__version__} has no class {name!r}")
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise InvalidInput(f"{self.file.path} describes a {name}, which is not a model")
        return cls


def other_model(main: JsonFile) -> OtherModel | None:
    """Return the model that a file describes, or ``None`` if it is not timm's or diffusers'."""
    values = main.values
    if main.path.name == PIPELINE:
        parts = [name for name, value in values.items() if isinstance(value, list) and all(value)]
        part = next((name for name in DENOISERS if name in parts), None)
        file = read_file(main.model, f"{part}/{CONFIG}") if part else None
        if file is None:
            raise Undecidable("the pipeline has no unet or transformer; name one model's folder")
        rest = ", ".join(
            name for name in parts if (name != part and "encoder" in name) or name == "vae"
        )
        note = (
            f"the figures are for the pipeline's {part} alone, without {rest}; body=True counts all"
        )
        return OtherModel(file, part, note if rest else None)
    is_timm = isinstance(values.get("architecture"), str) and "model_type" not in values
    return (
        OtherModel(main)
        if is_timm
        or "_diffusers_version" in values
        or ("_class_name" in values and "model_type" not in values)
        else None
    )
