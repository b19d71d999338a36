"""Plans: what one call of a kernel does to memory, worked out once for each combination of shapes.

A rule in ops/ describes a CUDA kernel's allocations by calling the methods of `Call`, which records them as steps.
dispatch/planner.py puts the steps in a `Plan`, and `VirtualDevices.take` runs them at every such call.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple, Tuple

from memcases.allocator.torch_versions import TorchVersion
from memcases.hardware import GpuModel
from memcases.virtual_gpu.device.block_tags import Request

# A step's actions: allocate, free, allocate a lasting workspace, try an optional one, and empty the cache.
TAKE, RELEASE, KEEP, TRY, EMPTY = range(5)

# The action, the slot that holds the address, and what is asked for. Outputs use the first slots, in order.
Step = Tuple[int, int, Request]


class Output(NamedTuple):
    """The layout of a tensor that a call creates or resizes."""

    shape: Any
    stride: Any
    dtype: Any
    device: Any


class Slot(NamedTuple):
    """Where a tensor of the result comes from: a new output, or else one of the call's own tensors."""

    is_new: bool
    position: int


@dataclass(frozen=True)
class Plan:
    """The allocations and results of one call of an op.

    `reads`, `writes` and `resizes` give positions among the call's tensors, in the order that they were passed. `small`
    is whether all its tensors are small enough to compute on the host.
    """

    device: int
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    result: Any
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    resizes: tuple[tuple[int, Output], ...]
    small: bool
    # In a run of `advise`, what each call adds to `effort.spent`.
    effort: dict[str, int] | None = None


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return divide_up(count, step) * step


def accumulator_size(tensor: Any) -> int:
    """Return the bytes per element in which a kernel sums this tensor: 16-bit floats are summed in 32 bits."""
    return int(max(4, tensor.element_size()) if tensor.is_floating_point() else tensor.element_size())


def storage_size(tensor: Any) -> int:
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int((last + 1) * tensor.element_size())


class Call:
    """One call, on meta tensors, for a rule to say what the CUDA kernel allocates and in which order.

    Outputs that the rule doesn't place come after its last step, and temporaries that it doesn't release go then.
    """

    def __init__(
        self, op: str, arguments: dict[str, Any], outputs: list[Any], gpu: GpuModel, release: TorchVersion
    ) -> None:
        self.op, self.arguments, self.results, self.card, self.release = op, arguments, outputs, gpu, release
        self.on_host: set[int] = set()
        self.assumptions: dict[str, str] = {}
        self._steps: list[Step] = []
        self._placed: set[int] = set()
        self._held: dict[int, Request] = {}
        self._slots = len(outputs)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def outputs(self, *positions: int) -> None:
        """Allocate these outputs now, or all that remain."""
        for position in positions or range(len(self.results)):
            if position < len(self.results):
                self.output_in(position, storage_size(self.results[position]))

    def output_in(self, position: int, size: int, margin: int = 0) -> None:
        """Allocate an output now, in a block that may be larger than its elements need."""
        if position < len(self.results) and position not in self._placed | self.on_host:
            self._placed.add(position)
            tensor = self.results[position]
            if size:
                self._steps.append((TAKE, position, Request(self.op, size, tensor.shape, tensor.dtype, margin=margin)))

    def first_result(self) -> Any:
        """Return the first new output, or else the tensor that an `out=` or in-place call writes."""
        return self.results[0] if self.results else self.arguments.get("out", self.arguments.get("self"))

    def temporary(self, size: int) -> int:
        """Allocate a temporary, and return its slot for `free`."""
        return self._hold(Request(self.op, size))

    def briefly(self, *sizes: int) -> None:
        """Take temporaries, and give them back in the opposite order, as C++ does on leaving a scope."""
        self.free(*reversed([self.temporary(size) for size in sizes]))

    def like(self, tensor: Any) -> int:
        """Allocate a temporary as large as the tensor, and return its slot."""
        return self.temporary(tensor.numel() * tensor.element_size())

    def contiguous(self, *tensors: Any) -> None:
        """Hold a copy of each tensor that isn't contiguous."""
        for tensor in tensors:
            if tensor is not None and not tensor.is_contiguous():
                self.like(tensor)

    def free(self, *slots: int) -> None:
        for slot in slots:
            if slot in self._held:
                self._steps.append((RELEASE, slot, self._held.pop(slot)))

    def workspace(self, library: str, size: int, *, kept: bool, margin: int = 0) -> None:
        """Allocate a library's workspace. A kept one is taken only by the first call with each handle and stream."""
        request = Request(f"{library} workspace", size, workspace=True, margin=margin)
        if not kept:
            self._hold(request)
        elif size:
            self._steps.append((KEEP, -1, request))

    def if_there_is_room(self, library: str, size: int) -> None:
        """Allocate and free an optional workspace, without which the library uses a slower algorithm."""
        if size:
            self._steps.append((TRY, -1, Request(f"{library} workspace", size, workspace=True)))

    def empty_cache_once(self) -> None:
        """Empty the allocator's cache, but only on the first call with these shapes."""
        self._steps.append((EMPTY, -1, Request(self.op, 0)))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Give back the temporaries that are taken inside, in the opposite order."""
        before = set(self._held)
        yield
        self.free(*(slot for slot in reversed(list(self._held)) if slot not in before))

    def finish(self) -> tuple[Step, ...]:
        self.outputs()
        self.free(*reversed(self._held))
        return tuple(self._steps)

    def _hold(self, request: Request) -> int:
        slot, self._slots = self._slots, self._slots + 1
        if request.size:
            self._held[slot] = request
            self._steps.append((TAKE, slot, request))
        return slot
