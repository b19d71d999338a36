"""Fill large host tensors with zeros without using host memory.

A sharded model's state dict is gathered on the host, where it would otherwise take the whole model's size in zeros.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import traceback
from typing import Any

from memcases.sizes import MiB
from memcases.virtual_gpu.device.gpus import VirtualDevices

_SMALLEST = MiB
# MAP_FIXED, from linux/mman.h.
_FIXED = 0x10
_GATHERED = "A state dict that is copied to the host takes none of the memory there that it would (first at {here})."


def is_for_a_state_dict() -> bool:
    """Return whether a state dict is being gathered. torch, accelerate and DeepSpeed name such functions after it."""
    return any("state_dict" in frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(1)))


def can_clear(tensor: Any) -> bool:
    is_large = tensor.device.type == "cpu" and tensor.numel() * tensor.element_size() >= _SMALLEST
    return bool(is_large and tensor.is_contiguous() and not tensor.is_shared())


def clear(devices: VirtualDevices, tensor: Any) -> None:
    """Make a tensor of a state dict read as zeros, and record that it takes no memory."""
    devices.assume("gathered-state-dict", _GATHERED)
    map_zeros(tensor)


def map_zeros(tensor: Any) -> None:
    """Make a tensor read as zeros, by mapping untouched pages over its own."""
    start = tensor.data_ptr()
    end = start + tensor.numel() * tensor.element_size()
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
    remap, flags = ctypes.CDLL(None).mmap, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED
    remap.restype, access = ctypes.c_void_p, mmap.PROT_READ | mmap.PROT_WRITE
    if remap(ctypes.c_void_p(first), ctypes.c_size_t(last - first), access, flags, -1, ctypes.c_long(0)) != first:
        raise MemoryError("no room for a state dict's addresses")
