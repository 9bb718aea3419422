"""How many tokens an image takes in the prompt of a vision-language model."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PretrainedConfig

USUAL_SIDE = 224
"""The pixels that are assumed where neither the mark nor the config gives a size."""


def height_and_width(size: object) -> tuple[int, int]:
    """Return the size that a side or a shape stands for, or the usual one for anything else."""
    if isinstance(size, list | tuple):
        return size[-2], size[-1]
    return (size, size) if isinstance(size, int) else (USUAL_SIDE, USUAL_SIDE)


def patch_grid(vision: PretrainedConfig, size: object) -> tuple[int, int]:
    """Return the rows and columns of patches, rounded as Qwen2-VL's ``smart_resize`` does."""
    merge = vision.spatial_merge_size
    rows, columns = (round(side / (vision.patch_size * merge)) for side in height_and_width(size))
    return max(rows, 1) * merge, max(columns, 1) * merge


def tokens_per_image(
    config: PretrainedConfig, arguments: Collection[str], size: object
) -> int | None:
    """Return the tokens of one image, or ``None`` if the config does not say.

    ``arguments`` are those of ``forward``. Only a model that takes a grid uses ``size``.
    """
    vision = getattr(config, "vision_config", None)
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if not isinstance(patch, int) or "pixel_values" not in arguments:
        return None
    if "image_grid_thw" in arguments:
        merge = getattr(vision, "spatial_merge_size", None)
        if not isinstance(merge, int):
            return None
        rows, columns = patch_grid(vision, size)
        return rows * columns // merge**2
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
