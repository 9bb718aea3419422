"""Adding one image to each prompt of a vision-language model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_GRID_SIDE = 16  # patches, for models that take any size: 224 pixels at the usual patch size


def add_image(
    config: PretrainedConfig,
    arguments: Collection[str],
    ids: torch.Tensor,
    noise: Callable[..., torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Return the inputs for one image per row, and write its placeholder tokens into ``ids``.

    The result is empty if the config does not say how many tokens an image takes, or if the prompt
    has no room for them. The model then runs on text alone.
    """
    vision, rows = config.vision_config, len(ids)
    token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
    count = _tokens_per_image(config, arguments)
    if token is None or count is None or count + 2 > ids.shape[1]:
        return {}
    ids[:, 1 : count + 1] = token
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if "image_grid_thw" not in arguments:
        tiles = (1,) if "pixel_attention_mask" in arguments else ()
        return {"pixel_values": noise(*tiles, channels, vision.image_size, vision.image_size)}
    if start := getattr(config, "vision_start_token_id", None):
        ids[:, 0] = start
    width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    token_types = {}
    if "mm_token_type_ids" in arguments:
        token_types["mm_token_type_ids"] = (ids == token).long()
    return {
        "pixel_values": noise(_GRID_SIDE**2, width).flatten(0, 1),
        "image_grid_thw": torch.tensor([[1, _GRID_SIDE, _GRID_SIDE]] * rows, device=ids.device),
        **token_types,
    }


def _tokens_per_image(config: PretrainedConfig, arguments: Collection[str]) -> int | None:
    vision = config.vision_config
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if not isinstance(patch, int):
        return None
    if "image_grid_thw" in arguments:
        merge = getattr(vision, "spatial_merge_size", None)
        return merge and (_GRID_SIDE // merge) ** 2
    tiled = hasattr(config, "image_grid_pinpoints") or hasattr(config, "spatial_merge_size")
    if not isinstance(side, int) or tiled:
        return None
    stated = getattr(config, "mm_tokens_per_image", None)
    if isinstance(stated, int):
        return stated
    patches = (side // patch) ** 2
    if "pixel_attention_mask" in arguments:
        return patches // config.scale_factor**2 if hasattr(config, "scale_factor") else None
    # These project each patch to one token.
    direct = hasattr(config, "projection_dim") or getattr(config, "image_seq_length", 0) == patches
    return patches if direct else None
