"""A model of torch's CUDA caching allocator, for one device.

It mirrors ``c10/cuda/CUDACachingAllocator.cpp``, with the constants of
``c10/core/AllocatorConfig.h``. Method docstrings name the upstream functions.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass

from ..units import MIB, round_up

MIN_BLOCK = 512
SMALL_SIZE = MIB
SMALL_BUFFER = 2 * MIB
MIN_LARGE_ALLOC = 10 * MIB
LARGE_BUFFER = 20 * MIB
ROUND_LARGE = 2 * MIB
UNLIMITED = 1 << 96

# A free block's key is its size and then its address, so that keys sort as upstream's
# comparator does. Each new segment lies below the last, because the driver takes its address
# ranges from mmap, which Linux fills from the top down. With ``oldest_first`` it lies above.
_SHIFT = 128
_USED, _FREE, _UNMAPPED = range(3)


@dataclass(frozen=True)
class AllocatorSettings:
    """The options of ``PYTORCH_CUDA_ALLOC_CONF`` that are modelled, and torch's block order."""

    expandable_segments: bool = False
    max_split_bytes: int = UNLIMITED
    oldest_first: bool = False
    """Of blocks of one size, prefer the oldest segment: ``BlockComparatorSizeCounterAddress``."""


class Block:
    """A range of addresses in a segment, linked to its neighbours there."""

    __slots__ = ("address", "next", "pool", "previous", "size", "state")

    def __init__(self, pool: _Pool, address: int, size: int, state: int) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.state = state
        self.previous: Block | None = None
        self.next: Block | None = None

    def split(self, size: int) -> Block:
        """Keep the first ``size`` bytes, and return the rest as a block in the same state."""
        rest = Block(self.pool, self.address + size, self.size - size, self.state)
        rest.previous, rest.next = self, self.next
        if self.next is not None:
            self.next.previous = rest
        self.next, self.size = rest, size
        return rest

    def absorb(self, following: Block) -> None:
        """Merge the next block into this one."""
        self.size += following.size
        self.next = following.next
        if following.next is not None:
            following.next.previous = self


class _Pool:
    """The free blocks of one stream and one size class, small or large."""

    def __init__(self, page: int) -> None:
        self.page = page
        self.keys: list[int] = []
        self.blocks: dict[int, Block] = {}
        self.first: Block | None = None  # the first block of the pool's expandable segment

    def add(self, block: Block) -> None:
        key = block.size << _SHIFT | block.address
        insort(self.keys, key)
        self.blocks[key] = block

    def remove(self, block: Block) -> None:
        key = block.size << _SHIFT | block.address
        del self.keys[bisect_left(self.keys, key)], self.blocks[key]

    def release(self, block: Block) -> Block:
        """Mark a block free, merge it with free neighbours, and return it (``free_block``)."""
        block.state = _FREE
        before, after = block.previous, block.next
        if after is not None and after.state == _FREE:
            self.remove(after)
            block.absorb(after)
        if before is not None and before.state == _FREE:
            self.remove(before)
            before.absorb(block)
            block = before
        self.add(block)
        return block


class CachingAllocator:
    """Hands out blocks while reserving at most ``limit`` bytes.

    Where the real one would raise, this one sets ``overflowed`` and raises its own limit by
    just enough, so that one pass also shows how much would have been needed.
    """

    def __init__(self, settings: AllocatorSettings, limit: int = UNLIMITED) -> None:
        self.limit = limit
        self.overflowed = False
        self.allocated = 0
        self.reserved = 0
        self._expandable = settings.expandable_segments
        self._max_split = settings.max_split_bytes
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self._oldest_first = settings.oldest_first
        self._edge = 1 << (_SHIFT - 1)

    def allocate(self, request: int, stream: int = 0) -> Block:
        """Return a block of at least ``request`` bytes from the stream's pools (``malloc``)."""
        size = -(-request // MIN_BLOCK) * MIN_BLOCK
        small = size <= SMALL_SIZE
        pool = self._pools.get((stream, small)) or self._add_pool(stream, small)
        block = self._take_free(pool, size) or self._reserve(pool, size)
        spare = block.size - size
        if small or self._expandable:  # should_split
            split = spare >= MIN_BLOCK
        else:
            split = spare > SMALL_SIZE and size < self._max_split
        if split:
            pool.add(block.split(size))
        block.state = _USED
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        """Return a block to its pool. Its memory stays reserved."""
        self.allocated -= block.size
        block.pool.release(block)

    def empty_cache(self) -> None:
        """Give unused segments and pages back to the device (``release_cached_blocks``)."""
        for pool in self._pools.values():
            for block in list(pool.blocks.values()):
                self._release(block)

    def _add_pool(self, stream: int, small: bool) -> _Pool:
        pool = self._pools[stream, small] = _Pool(SMALL_BUFFER if small else LARGE_BUFFER)
        return pool

    def _take_free(self, pool: _Pool, size: int) -> Block | None:
        """Remove and return the free block that fits best, if any (``get_free_block``).

        Oversize blocks are kept for large requests, and blocks that can grow are taken last.
        """
        keys = pool.keys
        index = bisect_left(keys, size << _SHIFT)
        if index == len(keys):
            return None
        block = pool.blocks[keys[index]]
        while self._expandable and index + 1 < len(keys):
            candidate = pool.blocks[keys[index + 1]]
            if _size_if_grown(candidate) >= _size_if_grown(block):
                break
            block, index = candidate, index + 1
        too_large = self._max_split if size < self._max_split else size + LARGE_BUFFER
        if block.size >= too_large:
            return None
        del pool.blocks[keys.pop(index)]
        return block

    def _reserve(self, pool: _Pool, size: int) -> Block:
        """Reserve a new block (``alloc_block``), freeing caches first as ``malloc`` does."""
        if self.reserved + self._growth(pool, size) > self.limit:
            self._release_oversize(pool, size)
        if self.reserved + self._growth(pool, size) > self.limit:
            self.empty_cache()
        growth = self._growth(pool, size)
        self.reserved += growth
        if self.reserved > self.limit:
            self.overflowed, self.limit = True, self.reserved
        if self._expandable:
            return self._map(pool, size)
        return self._segment(pool, growth, _FREE)

    def _growth(self, pool: _Pool, size: int) -> int:
        """Return the bytes to reserve: ``get_allocation_size``, or the pages to be mapped."""
        if self._expandable:
            return sum(pages for _, pages in self._pages(pool, size))
        if pool.page == SMALL_BUFFER:
            return SMALL_BUFFER
        return LARGE_BUFFER if size < MIN_LARGE_ALLOC else round_up(size, ROUND_LARGE)

    def _segment(self, pool: _Pool, size: int, state: int) -> Block:
        before = self._edge
        self._edge += size if self._oldest_first else -size
        return Block(pool, min(before, self._edge), size, state)

    def _pages(self, pool: _Pool, size: int) -> list[tuple[Block, int]]:
        """Return the unmapped blocks, and the bytes to map of each, that make room for ``size``.

        They are in the lowest gap that is large enough (``find_expandable_block``).
        """
        if pool.first is None:
            pool.first = self._segment(pool, UNLIMITED, _UNMAPPED)
        plan: list[tuple[Block, int]] = []
        missing = size
        block: Block | None = pool.first
        while block is not None and (missing > 0 or not plan):
            if block.state == _USED:
                plan, missing = [], size
            elif block.state == _FREE:
                missing -= block.size
            else:
                pages = min(block.size, round_up(max(missing, 1), pool.page))
                plan.append((block, pages))
                missing -= pages
            block = block.next
        return plan

    def _map(self, pool: _Pool, size: int) -> Block:
        """Map pages for ``size`` bytes and return the block (``try_allocate_expandable_block``)."""
        for gap, pages in self._pages(pool, size):
            if pages < gap.size:
                gap.split(pages)
            block = pool.release(gap)
        pool.remove(block)
        return block

    def _release_oversize(self, pool: _Pool, size: int) -> None:
        """Release one oversize block that is large enough, or else the largest few.

        This is ``release_available_cached_blocks``.
        """
        wanted = max(size, self._max_split)
        oversize = [pool.blocks[key] for key in pool.keys if key >> _SHIFT >= self._max_split]
        enough = [block for block in oversize if block.size >= wanted]
        for block in enough[:1] or reversed(oversize):
            if wanted > 0 and not self._expandable:
                wanted -= block.size
                self._release(block)

    def _release(self, block: Block) -> None:
        """Give back a whole segment (``release_block``) or whole pages (``unmap_block``)."""
        pool = block.pool
        if not self._expandable:
            if block.previous is None and block.next is None:
                pool.remove(block)
                self.reserved -= block.size
            return
        assert pool.first is not None
        offset = block.address - pool.first.address
        lead = round_up(offset, pool.page) - offset
        pages = (block.size - lead) // pool.page * pool.page
        if pages <= 0:
            return
        pool.remove(block)
        if lead:
            head, block = block, block.split(lead)
            pool.add(head)
        if pages < block.size:
            pool.add(block.split(pages))
        self.reserved -= pages
        block.state = _UNMAPPED
        if block.next is not None and block.next.state == _UNMAPPED:
            block.absorb(block.next)
        if block.previous is not None and block.previous.state == _UNMAPPED:
            block.previous.absorb(block)


def _size_if_grown(block: Block) -> int:
    """Return a free block's size plus the unmapped range that it could grow into."""
    after = block.next
    return block.size + (after.size if after is not None and after.state == _UNMAPPED else 0)


_NO_POOL = _Pool(0)


class PlainAllocator(CachingAllocator):
    """Counts bytes and caches nothing, as on a CPU."""

    def allocate(self, request: int, stream: int = 0) -> Block:
        self.reserved = self.allocated = self.allocated + request
        if self.reserved > self.limit:
            self.overflowed, self.limit = True, self.reserved
        return Block(_NO_POOL, 0, request, _USED)

    def free(self, block: Block) -> None:
        self.reserved = self.allocated = self.allocated - block.size
