"""Find from the C stack whether compiled host code, and not Python, called the op that is running."""

from __future__ import annotations

import ctypes
import functools
import os
import re

from memcases.profiler import call_sites
from memcases.virtual_gpu.device.gpus import VirtualDevices

_libc = ctypes.PyDLL(None)
# The libraries through which any call of an op passes. libtorch_cuda holds the host code of torch's own kernels.
_DISPATCHER = re.compile(r"/lib(torch_cpu|torch_python|c10)\.so$|/backend\.so$")
# The stack of one of autograd's threads begins in these.
_THREADS = re.compile(r"/lib(c|pthread|stdc\+\+|gomp)[-.][^/]*$")


@functools.lru_cache(None)
def library_at(address: int) -> str:
    """Return the path of the library or the program that has code at this address."""
    found = (ctypes.c_char_p * 4)()  # Dl_info, whose first field is the path.
    return os.fsdecode(found[0] or b"") if _libc.dladdr(ctypes.c_void_p(address), found) else ""


def is_host_code_calling() -> bool:
    """Return whether the innermost call into torch's dispatcher came from a library other than Python itself."""
    for depth in (64, 4096):
        frames, has_dispatched = (ctypes.c_void_p * depth)(), False
        for address in frames[: _libc.backtrace(frames, depth)]:
            kind = _kind_of(address or 0)
            if has_dispatched and kind != "dispatcher":
                return kind == "other"
            has_dispatched = kind == "dispatcher"
    return False


def warn_of_read(devices: VirtualDevices, settled_by: str) -> None:
    said = f"An op's host code read data that was made up, at {call_sites.here()}, so the program may need more."
    devices.warn("host-code-read", said, settled_by)


@functools.lru_cache(None)
def _kind_of(address: int) -> str:
    library = library_at(address)
    if _DISPATCHER.search(library):
        return "dispatcher"
    python = library_at(ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value)
    return "python" if library == python or _THREADS.search(library) else "other"
