"""A model of torch's CUDA caching allocator, for one device.

It mirrors ``c10/cuda/CUDACachingAllocator.cpp``, with the constants of
``c10/core/AllocatorConfig.h``. Method docstrings name the upstream functions.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass

from .._core.units import MIB, round_up

MIN_BLOCK = 512
SMALL_SIZE = MIB
SMALL_BUFFER = 2 * MIB
MIN_LARGE_ALLOC = 10 * MIB
LARGE_BUFFER = 20 * MIB
ROUND_LARGE = 2 * MIB
UNLIMITED = 1 << 96

# A free block's key is its size and then its address, so that keys sort as upstream's
# comparator does. Each new segment lies below the last, because the driver takes its address
# ranges from mmap, which Linux fills from the top down. To put the oldest first, it lies above.
_SHIFT = 128
_USED, _FREE, _UNMAPPED = range(3)


@dataclass(frozen=True)
class AllocatorSettings:
    expandable_segments: bool = False
    max_split_bytes: int = UNLIMITED
    oldest_first: bool = False
    """Of equal blocks, it takes the oldest segment's: ``BlockComparatorSizeCounterAddress``."""


class Block:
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
        self.size += following.size
        self.next = following.next
        if following.next is not None:
            following.next.previous = self


class _Pool:
    """The free blocks of one size class."""

    def __init__(self, page: int) -> None:
        self.page = page
        self.keys: list[int] = []
        self.blocks: dict[int, Block] = {}
        self.first: Block | None = None  # of its expandable segment

    def add(self, block: Block) -> None:
        key = block.size << _SHIFT | block.address
        insort(self.keys, key)
        self.blocks[key] = block

    def remove(self, block: Block) -> None:
        key = block.size << _SHIFT | block.address
        del self.keys[bisect_left(self.keys, key)], self.blocks[key]

    def release(self, block: Block) -> Block:
        """``free_block``: mark it free, and merge it with its free neighbours."""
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
        """``malloc``. Streams share no block."""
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
        self.allocated -= block.size
        block.pool.release(block)

    def empty_cache(self) -> None:
        """``release_cached_blocks``."""
        for pool in self._pools.values():
            for block in list(pool.blocks.values()):
                self._release(block)

    def _add_pool(self, stream: int, small: bool) -> _Pool:
        pool = self._pools[stream, small] = _Pool(SMALL_BUFFER if small else LARGE_BUFFER)
        return pool

    def _take_free(self, pool: _Pool, size: int) -> Block | None:
        """``get_free_block``: the best fit, sparing oversize blocks and those that can grow."""
        keys = pool.keys
        index = bisect_left(keys, size << _SHIFT)
        if index == len(keys):
            return None
        block = pool.blocks[keys[index]]
        while self._expandable and index + 1 < len(keys):
            rival = pool.blocks[keys[index + 1]]
            if _reach(rival) >= _reach(block):
                break
            block, index = rival, index + 1
        if block.size >= (self._max_split if size < self._max_split else size + LARGE_BUFFER):
            return None
        del pool.blocks[keys.pop(index)]
        return block

    def _reserve(self, pool: _Pool, size: int) -> Block:
        """``alloc_block``, with ``malloc``'s retries after releasing cached memory."""
        if self.reserved + self._growth(pool, size) > self.limit:
            self._release_oversize(pool, size)
        if self.reserved + self._growth(pool, size) > self.limit:
            self.empty_cache()
        growth = self._growth(pool, size)
        self.reserved += growth
        if self.reserved > self.limit:
            self.overflowed, self.limit = True, self.reserved
        return self._map(pool, size) if self._expandable else self._segment(pool, growth, _FREE)

    def _growth(self, pool: _Pool, size: int) -> int:
        """``get_allocation_size``, or the pages that an expandable segment has to map."""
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
        """``find_expandable_block``: the lowest gap that holds ``size``, and what to map of it."""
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
        """``try_allocate_expandable_block``."""
        for gap, pages in self._pages(pool, size):
            if pages < gap.size:
                gap.split(pages)
            block = pool.release(gap)
        pool.remove(block)
        return block

    def _release_oversize(self, pool: _Pool, size: int) -> None:
        """``release_available_cached_blocks``: one block that is enough, or the largest few."""
        wanted = max(size, self._max_split)
        oversize = [pool.blocks[key] for key in pool.keys if key >> _SHIFT >= self._max_split]
        enough = [block for block in oversize if block.size >= wanted]
        for block in enough[:1] or reversed(oversize):
            if wanted > 0 and not self._expandable:
                wanted -= block.size
                self._release(block)

    def _release(self, block: Block) -> None:
        """``release_block`` for a whole segment, or ``unmap_block`` for whole pages."""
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


def _reach(block: Block) -> int:
    """A free block's size with the unmapped range that it could grow into."""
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
