"""Adding one image to each prompt of a vision-language model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

from ..._core.errors import InvalidInput
from ..checkpoints.images import patch_grid, tokens_per_image

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def add_image(
    config: PretrainedConfig,
    arguments: Collection[str],
    ids: torch.Tensor,
    noise: Callable[..., torch.Tensor],
    size: object,
) -> dict[str, torch.Tensor]:
    """Return the inputs for one image per row, and write its placeholder tokens into ``ids``.

    The result is empty if the config does not say how many tokens an image takes, or if the prompt
    has no room for them. The model then runs on text alone, unless the mark gives a ``size``.
    """
    vision, rows = config.vision_config, len(ids)
    token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
    count = tokens_per_image(config, arguments, size)
    if token is None or count is None:
        return {}
    if count + 2 > ids.shape[1]:
        if size is None:
            return {}
        problem = f"seq_len={ids.shape[1]} has no room for the image's {count} tokens"
        raise InvalidInput(f"{problem}; make it {count + 2} or more", fix={"seq_len": count + 2})
    ids[:, 1 : count + 1] = token
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if "image_grid_thw" not in arguments:
        tiles = (1,) if "pixel_attention_mask" in arguments else ()
        return {"pixel_values": noise(*tiles, channels, vision.image_size, vision.image_size)}
    if start := getattr(config, "vision_start_token_id", None):
        ids[:, 0] = start
    width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    grid, token_types = patch_grid(vision, size), {}
    if "mm_token_type_ids" in arguments:
        token_types["mm_token_type_ids"] = (ids == token).long()
    return {
        "pixel_values": noise(grid[0] * grid[1], width).flatten(0, 1),
        "image_grid_thw": torch.tensor([[1, *grid]] * rows, device=ids.device),
        **token_types,
    }
