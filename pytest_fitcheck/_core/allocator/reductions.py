"""The buffer in which CUDA's reduction kernel gathers the partial results of its blocks."""

from __future__ import annotations

from ..hardware.chips import Chip

_MAX_THREADS, _WARP = 512, 32
_MIN_VALUES, _MAX_VALUES = 16, 256  # for one thread


def staging_bytes(rows: int, columns: int, chip: Chip) -> int:
    """Return the buffer's size for summing a matrix's rows in fp32, as a bias's gradient does.

    This mirrors ``setReduceConfig`` in ``aten/src/ATen/native/cuda/Reduce.cuh``. The buffer for a
    sum along the rows is smaller by a block's width, and is left out.
    """
    vector = next(size for size in (4, 2, 1) if columns % size == 0)
    threads = _MAX_THREADS // vector
    across, down = (min(1 << (n.bit_length() - 1), threads) for n in (columns // vector, rows))
    height = min(down, threads // min(across, _WARP))
    width = min(across, threads // height)
    values = -(-rows // height)
    grid = -(-columns // vector // width)
    wanted = chip.multiprocessors * (chip.threads_per_multiprocessor // (width * height))
    if values < _MAX_VALUES or grid > wanted:
        return 0
    blocks = max(min(-(-wanted // grid), -(-values // _MIN_VALUES)), -(-values // _MAX_VALUES))
    return 4 * columns * blocks * width * vector if blocks > 1 else 0
