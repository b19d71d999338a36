"""Forget the values that a kernel could have written: those of every block whose address it could have.

A kernel has no address but those in its arguments, those in the memory that they point to, and those that the GPU was
given earlier. So a block is *reached* once its address is among any launch's arguments, in data that host code copies
to the GPU, or in another reached block. From then on, until it is freed, every launch makes it unknown. Where a
kernel's arguments can't be found, every block is reached. No schema and no `const` is trusted.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import re
import sys
from typing import Any, Iterable, Sequence

from memcases.virtual_gpu.device.gpus import GPU_SHIFT, VirtualDevices

_WORD = 8
# More than this isn't searched for addresses, and is taken to hold them all.
_MOST_SEARCHED = 1 << 24
_TOO_SMALL = re.compile(r"(unsigned |signed )?(bool|char|short|int|float|double)|c10::(Half|BFloat16)|__half")
_ONE_WORD = re.compile(r".*\*( const| restrict)*|(unsigned )?long( long)?")


class Reach:
    """The blocks that kernels can reach."""

    def __init__(self, devices: VirtualDevices) -> None:
        self._devices, self._contents = devices, devices.contents
        self._lowest, self._highest = 1 << GPU_SHIFT, (devices.gpus.count + 1) << GPU_SHIFT
        # The allocation's number, by its address. That tells it from a later one in the same place.
        self._reached: dict[int, int] = {}

    def launch(self, words: Iterable[int] | None) -> None:
        """Forget what a kernel can reach, given the words of its arguments."""
        self.add(words)
        for address in self._contents.keys() & self._reached.keys():
            if self._reached.pop(address) == self._number(address):
                self.add([address])

    def add(self, words: Iterable[int] | None) -> None:
        """Forget the blocks that these numbers point into, and those that their data does. None stands for all."""
        self._devices.process_pending_frees()
        if words is None:
            live = (block for allocator in self._devices.allocators for block in allocator.live_blocks())
            self._reached = {block.address: self._number(block.address) for block in live}
            self._contents.clear()
            return
        for word in set(words):
            if self._lowest <= word < self._highest and (start := self.block_at(word)):
                self._reached[start] = self._number(start)
                if data := _held_bytes(entry := self._contents.pop(start, None)):
                    self.add(words_at(*data))
                del entry

    def addresses_in(self, source: int, size: int) -> Iterable[int] | None:
        """Return the words of the data that a copy takes from the host or a GPU, as far as they are known."""
        if source < self._lowest:
            return words_at(source, size)
        data = _held_bytes(self._contents.get(self.block_at(source)))
        return words_at(*data) if data else ()

    def known_bytes(self, address: int, size: int) -> bytes | None:
        start = self.block_at(address)
        entry, offset = self._contents.get(start), address - start
        data = None if hasattr(entry, "made_up") else _held_bytes(entry)
        return ctypes.string_at(data[0] + offset, size) if data and offset + size <= data[1] else None

    def block_at(self, address: int) -> int:
        """Return the start of the block that holds an address, or 0 if the allocator has no such memory."""
        allocator = self._devices.allocators[(address >> GPU_SHIFT) - 1]
        try:
            return int(allocator.block(address).address)
        except KeyError:
            pass
        try:
            blocks = allocator.segment_at(address)
        except KeyError:
            # A tensor may have been made of memory from cudaMalloc.
            return address if address in self._contents else 0
        block = next((block for block in blocks if address < block.address + block.size), None)
        return block.address if block and address <= block.address + block.requested else 0

    def _number(self, address: int) -> int:
        try:
            return int(self._devices.block(address).tag.step)
        except KeyError:
            return -1


def words_at(address: int, size: int) -> Iterable[int] | None:
    if size > _MOST_SEARCHED:
        return None
    return memoryview(ctypes.string_at(address, size - size % _WORD)).cast("Q")


def _held_bytes(entry: Any) -> tuple[int, int] | None:
    """Return where the host holds a block's bytes, and how many, if it does."""
    return (entry.data_ptr(), entry.numel()) if isinstance(entry, sys.modules["torch"].Tensor) else None


def argument_words(name: bytes | None, arguments: int, frame_ends: Sequence[int]) -> list[int] | None:
    """Return the words of a launch's arguments, and perhaps more. Return None if they can't be found.

    `arguments` is the address of an array with the address of each.
    """
    kinds = parameter_types(name) if name else None
    if kinds is None:
        return None
    words: list[int] = []
    for kind, address in zip(kinds, words_at(arguments, _WORD * len(kinds)) or ()):
        if _ONE_WORD.fullmatch(kind):
            words += words_at(address, _WORD) or ()
        elif not _TOO_SMALL.fullmatch(kind):
            # Nothing tells a structure's size, but on the stack it ends before its frame does.
            frame = bisect.bisect_right(frame_ends, address)
            found = words_at(address, frame_ends[frame] - address) if 0 < frame < len(frame_ends) else None
            if found is None:
                return None
            words += found
    return words


@functools.lru_cache(None)
def parameter_types(name: bytes) -> list[str] | None:
    """Return the types in a C++ function's mangled name, or None if it isn't one, as with `extern "C"`."""
    library = ctypes.CDLL("libstdc++.so.6")
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not name.startswith(b"_Z") or not (address := demangle(name, None, None, None)):
        return None
    text = ctypes.string_at(address).decode()
    library.free(ctypes.c_void_p(address))
    types: list[str] = []
    end, depth = len(text) - 1, 0
    for at in reversed(range(len(text) - 1) if text.endswith(")") else ()):
        if not depth and text[at] in ",(":
            types.insert(0, text[at + 1 : end].strip())
            end = at
            if text[at] == "(":
                return [each for each in types if each]
        else:
            depth += (text[at] in ")>]}") - (text[at] in "(<[{")
            if depth < 0:
                break
    return None
