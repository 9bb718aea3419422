"""Hollow safetensors files, which have their tensors' names and shapes but not their values.

A hollow tensor is stored with no elements, and its shape is in the file's metadata. ``SEAL``
follows the last tensor, so that any other reader refuses the file. This module imports no torch.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

SHAPES_KEY = "fitcheck_hollow"
SEAL = b"\nfitcheck left out the values\n"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Quantizers keep settings in small integer tensors, as bitsandbytes does in ``quant_state``.
_MAX_SETTINGS_BYTES = 512
_INTEGERS = ("U", "I", "BOOL")

Read = Callable[[int, int], bytes]
"""Returns so many bytes of a file, given the offset and the count."""


def hollow_copy(read: Read, name: str) -> bytes:
    """Return a hollow copy of a safetensors file. Only its header and its settings are read."""
    size = int.from_bytes(read(0, 8), "little")
    try:
        header = dict(json.loads(read(8, size) if 0 < size <= _MAX_HEADER_BYTES else b""))
    except (ValueError, TypeError):
        raise OSError(f"{name} is not a safetensors file: its header cannot be read") from None
    metadata = dict(header.pop("__metadata__", None) or {})
    shapes = json.loads(metadata.get(SHAPES_KEY, "{}"))

    def content(key: str) -> bytes:
        start, end = header[key]["data_offsets"]
        if header[key]["dtype"].startswith(_INTEGERS) and end - start <= _MAX_SETTINGS_BYTES:
            return read(8 + size + start, end - start) if end > start else b""
        shapes.setdefault(key, header[key]["shape"])
        header[key]["shape"] = [0]
        return b""

    data = bytearray()
    keys = sorted(header, key=lambda key: header[key]["data_offsets"])
    with ThreadPoolExecutor(8) as pool:
        for key, part in zip(keys, list(pool.map(content, keys)), strict=True):
            header[key]["data_offsets"] = [len(data), len(data) + len(part)]
            data += part
    header["__metadata__"] = metadata | {SHAPES_KEY: json.dumps(shapes)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data + SEAL
