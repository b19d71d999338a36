"""The virtual GPU's answers to host code, which reaches them through the C files here.

No exception can pass through host code, which may be C and may ignore an error code. So a call that fails gets CUDA's
error code, and the exception is raised once Python has control again.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from types import FrameType
from typing import Any, Iterable, NoReturn

from memcases.errors import Unmodelled
from memcases.profiler.advise import effort
from memcases.virtual_gpu.device import callers
from memcases.virtual_gpu.device.gpus import GPU_SHIFT, VirtualDevices
from memcases.virtual_gpu.device.kernel_plans import round_up
from memcases.virtual_gpu.device.unsupported import NEEDS_HOST_CODE, stop
from memcases.virtual_gpu.null_cuda.library import answer_with, set_pointer
from memcases.virtual_gpu.null_cuda.reach import Reach, argument_words, words_at

# As in cards.h and engine.c.
_OUT_OF_MEMORY, _NOT_SUPPORTED = 2, 801
_CARD, _REFUSAL = struct.Struct("11l63sx"), struct.Struct("1023sx")
# The driver maps memory in pages, and packs small requests into them.
_PAGE, _ALIGNMENT = 2 << 20, 512

_LAUNCHED = (
    "The host code of CUDA kernels ran, but not the kernels: whatever they could have written is unknown (first at "
    "{here})."
)
_MULTIPLIED = "An extension calls cuBLAS itself, which is taken to need only the workspace that it is given ({here})."
_ALLOCATED = (
    "An extension took memory from cudaMalloc, outside torch's figures. Requests above 1 MiB count as whole pages of 2 "
    "MiB (first at {here})."
)


class HostCode:
    """Each public method but `raise_held` answers the question of its name in engine.c."""

    def __init__(self, library: Any, devices: VirtualDevices) -> None:
        self._library, self._devices, self._reach = library, devices, Reach(devices)
        self._addresses_used = 0
        self._held: BaseException | None = None
        self._kernel_name = functools.lru_cache(None)(self._find_kernel_name)
        gpu = devices.gpus.card
        card = _CARD.pack(
            *(gpu.total, 10 * gpu.capability[0] + gpu.capability[1], gpu.multiprocessors),
            *(gpu.threads_per_multiprocessor, gpu.blocks_per_multiprocessor),
            *(gpu.shared_memory_per_multiprocessor, gpu.shared_memory_per_block, gpu.l2_cache),
            *(gpu.core_mhz * 1000, gpu.memory_mhz * 1000, gpu.bus_bits, f"{gpu.name} (virtual)".encode()),
        )
        self._fill("card", card)
        for name in ("get_device", "set_device", "stream_of", "set_stream", "new_stream"):
            set_pointer(library, name, devices.backend.address_of(name))
        answer_with(library, self._answer)

    def raise_held(self) -> None:
        """Raise what failed on a thread that runs no Python, such as autograd's."""
        error, self._held = self._held, None
        if error:
            raise error

    def count(self, *_: int) -> int:
        return len(self._devices.driver.visible())

    def free_memory(self, device: int, *_: int) -> int:
        self._devices.size_for_program()
        return self._devices.free_memory(device)

    def take(self, device: int, size: int, *_: int) -> None:
        self._devices.assume("cuda-malloc", _ALLOCATED)
        self._devices.has_used_malloc = True
        self._devices.take_outside(device, _in_pages(size), "cuda_malloc")

    def give_back(self, device: int, size: int, *_: int) -> None:
        if not self._devices.driver.in_bad_fork:
            self._devices.take_outside(device, -_in_pages(size), "cuda_malloc")

    def addresses(self, device: int, size: int, *_: int) -> int:
        self._addresses_used += round_up(size + 1, _PAGE)
        return ((device + 1) << GPU_SHIFT) + self._addresses_used - round_up(size, _PAGE)

    def write(self, target: int, source: int, size: int, *_: int) -> None:
        self._reach.add(self._reach.addresses_in(source, size) if source else ())
        self._reach.add([target])

    def read(self, target: int, source: int, size: int, *_: int) -> None:
        self._devices.wait_for_stream((source >> GPU_SHIFT) - 1)
        if (known := self._reach.known_bytes(source, size)) is not None:
            ctypes.memmove(target, known, size)
        elif self._devices.job.refuse_unknown:
            stop(self._devices.assume, "host code reads data that the virtual GPU lacks. Leave out --refuse-unknown.")
        else:
            ctypes.memset(target, 0, size)
            callers.warn_of_read(self._devices, "")

    def launch(self, kernel: int, arguments: int, frame_ends: int, frames: int) -> None:
        self._run(argument_words(self._kernel_name(kernel), arguments, list(words_at(frame_ends, 8 * frames) or ())))

    def multiply(self, arguments: int, size: int, *_: int) -> None:
        self._devices.assume("extension-cublas", _MULTIPLIED)
        self._run(words_at(arguments, size))

    def refuse(self, function: int, caller: int, *_: int) -> NoReturn:
        name, library = ctypes.string_at(function).decode(), os.path.basename(callers.library_at(caller))  # noqa: PTH119
        if not self._devices.backend.runs_host_code:
            reason = f"{library} calls CUDA. {NEEDS_HOST_CODE}"
        elif name == "cuGetExportTable":
            reason = (
                f"{library} has a CUDA runtime of its own linked in, which the virtual GPU can't replace. If it is "
                "yours, build it with nvcc -cudart shared."
            )
        else:
            reason = f"the virtual GPU doesn't model {name}, which {library} calls. Do without what needs it."
        stop(self._devices.assume, reason)

    def _run(self, words: Iterable[int] | None) -> None:
        backend = self._devices.backend
        self._devices.assume("host-code", _LAUNCHED)
        backend.launch(backend.get_stream(backend.get_device()))
        effort.spent["extensions"] += 1
        self._reach.launch(words)

    def _answer(self, question: bytes, *numbers: int) -> int:
        try:
            return getattr(self, question.decode())(*numbers) or 0
        except BaseException as error:
            self._fill("refusal", _REFUSAL.pack(str(error).encode()))
            if caller := sys._getframe().f_back:
                _raise_in(caller, error)
            else:
                self._held = self._held or error
            return _NOT_SUPPORTED if isinstance(error, Unmodelled) else _OUT_OF_MEMORY

    def _find_kernel_name(self, kernel: int) -> bytes | None:
        find = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("memcases_kernel_name", self._library))
        name: bytes | None = find(kernel)
        return name

    def _fill(self, variable: str, data: bytes) -> None:
        ctypes.memmove(ctypes.byref(ctypes.c_char.in_dll(self._library, f"memcases_{variable}")), data, len(data))


def _in_pages(size: int) -> int:
    return round_up(size, _PAGE if size > _PAGE // 2 else _ALIGNMENT)


def _raise_in(frame: FrameType, error: BaseException) -> None:
    """Raise the error in a frame as soon as that goes on, in place of any that host code throws. The first is kept."""

    def throw(*event: Any) -> NoReturn:
        raise error

    if getattr(frame.f_trace, "__code__", None) is not throw.__code__:
        frame.f_trace, frame.f_trace_opcodes = throw, True
        # Python calls a frame's own function only while the thread has one. Both go with the error.
        sys.settrace(lambda *call: None)
