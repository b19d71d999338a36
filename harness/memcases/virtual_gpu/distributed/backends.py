"""Mock NCCL and gloo backends for this rank's process groups.

`Rank` is this process's state, and each process group has a `GroupBackend`. Its `start` runs one collective: nccl.py
models the memory, and exchange.py passes the values between the live ranks, which are the ones that really run.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import torch

from memcases.errors import Unmodelled
from memcases.profiler.advise import effort
from memcases.profiler.profiler import Profiler
from memcases.protocol.job import too_many_ranks
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.distributed.collective_calls import CollectiveCall
from memcases.virtual_gpu.distributed.deadlocks import Waiter
from memcases.virtual_gpu.distributed.exchange import Exchange
from memcases.virtual_gpu.distributed.groups import Group
from memcases.virtual_gpu.distributed.nccl import Nccl, PendingTensors
from memcases.virtual_gpu.distributed.ranks import World, take_rank


class StartedCollective(NamedTuple):
    """A collective that is under way. `finish` waits for the other ranks."""

    device: Any
    held: PendingTensors
    finish: Callable[[], int]


class Rank:
    """This process as a rank of a distributed job, from its first process group on."""

    def __init__(self, profiler: Profiler, gpu: VirtualGpu) -> None:
        self.profiler, self.gpu = profiler, gpu
        self._starts = 0

    def join(self, rank: int, size: int) -> None:
        """Join the world. In a mirrored rank, this returns only if a live rank turns out to need it."""
        self.world: World = take_rank(self.profiler, rank, size)
        self.waiter = Waiter(self.world, self.fail)
        self._starts += 1
        self.gpu.devices.vote = functools.partial(_vote, self.group(range(size), "votes"))

    def has_mirrors(self) -> bool:
        return bool(self._starts) and len(self.world.live()) < self.world.size

    def fail(self, reason: str) -> Any:
        """End the run because of a mistake in the program."""
        raise Unmodelled(reason)

    def require_one_gpu_per_rank(self) -> None:
        if self.world.size > self.profiler.job.gpu_count:
            self.fail(too_many_ranks(self.world.size, self.world.size, self.profiler.job))

    def wait_for_all(self) -> None:
        """Wait for every live rank, as starting the default group does."""
        everyone = self.group(range(self.world.size), "start")
        everyone.collect(everyone.announce(CollectiveCall("init_process_group", [], []), None, []))

    def wait_for_key(self, key: str, is_set: Callable[[], bool]) -> None:
        def awaited() -> list[int] | None:
            return None if is_set() else [rank for rank in self.world.live() if rank != self.world.rank]

        # A store that is read before any group is made, or in a world of one, may be filled by any process.
        if self._starts and self.world.size > 1:
            self.waiter.until(awaited, f"the store, for {key!r}", " If a mirrored rank sets it, use --live-ranks all.")

    def start_alone(self, call: CollectiveCall, device: Any) -> StartedCollective:
        """Start a call on a backend of the program's own, such as torch's "fake" one, which talks to no other rank."""
        if call.inputs is not call.outputs:
            for tensor in call.outputs:
                self.gpu.values.forget(tensor)
        return StartedCollective(device, PendingTensors(None, call.outputs, []), int)

    def group(self, members: Sequence[int], name: str) -> Group:
        # torch names groups afresh after destroy_process_group.
        return Group(self.world, self.waiter, self.fail, members, f"{self._starts}/{name}")


def _vote(everyone: Group, yes: bool) -> bool:
    """Return whether every live rank would shorten this call of a model. Either all make its collectives, or none."""
    mine = everyone.announce(CollectiveCall("a call of the model", [], []), None, [b"y" if yes else None])
    return all(record.values[0] for record in everyone.collect(mine).records)


class GroupBackend:
    """One group's "nccl" or "gloo" backend. `identify` returns its members and name, once torch has set them."""

    def __init__(self, rank: Rank, kind: str, size: int, identify: Callable[[], tuple[Sequence[int], str]]) -> None:
        self._rank, self._kind, self._identify = rank, kind, identify
        self._nccl = Nccl(rank.gpu.devices, size, rank.profiler.job.nccl_buffers) if kind == "nccl" else None

    @functools.cached_property
    def _exchange(self) -> Exchange:
        members, name = self._identify()
        return Exchange(self._rank.gpu, self._rank.group(members, f"{name}/{self._kind}"), self._rank.profiler.warn)

    def connect(self, device: Any) -> None:
        """Make the communicator now, and not at the first collective."""
        if self._nccl:
            self._rank.require_one_gpu_per_rank()
            # NCCL does this in C++, without torch.cuda's knowledge.
            devices = self._rank.gpu.devices
            was_initialized = devices.is_initialized
            self._nccl.connect_eagerly(device.index)
            devices.is_initialized = was_initialized

    def close(self) -> None:
        if self._nccl:
            self._nccl.close()

    def barrier_device(self, named: int | None) -> Any:
        """Return the device of a barrier, as ProcessGroupNCCL::barrier guesses it."""
        if not self._nccl:
            return torch.device("cpu")
        guess = next(iter(self._nccl.devices), self._rank.world.rank % torch.cuda.device_count())
        return torch.device("cuda", guess if named is None else named)

    def start(self, call: CollectiveCall, device: Any, in_batch: bool) -> StartedCollective:
        devices = self._rank.gpu.devices
        devices.collectives += 1
        if effort.is_counting:
            effort.spent[effort.SENT] += max(sum(map(effort.size_of, each)) for each in (call.inputs, call.outputs))
        devices.has_pipeline |= call.is_pairwise
        if not self._nccl:
            # gloo works in the host's memory, even on a GPU's tensors.
            stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
            return StartedCollective(
                device, PendingTensors(stream, call.outputs, call.inputs), self._exchange.start(call, None)
            )
        self._rank.require_one_gpu_per_rank()
        held = self._nccl.launch(call, device, in_batch)
        gpu = self._rank.profiler.first_gpu + devices.driver.gpu_behind(device.index)
        # NCCL has no tags.
        return StartedCollective(device, held, self._exchange.start(call._replace(tag=0), gpu))
