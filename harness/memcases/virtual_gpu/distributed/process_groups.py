"""Patch torch.distributed so that its own code makes process groups with our mock backends behind them.

`replace_backends` swaps ProcessGroupNCCL and ProcessGroupGloo for subclasses of `_Facade`. When torch registers one
with a group, `_Groups` makes a `GroupBackend` for it, and sends the group's collectives there. This module imports
torch.
"""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import Any, Callable, Sequence

import torch
from torch.distributed import distributed_c10d as c10d

from memcases.patching import patches, torch_versions
from memcases.virtual_gpu.device.unsupported import refusal
from memcases.virtual_gpu.distributed import c10d_ops
from memcases.virtual_gpu.distributed.backends import GroupBackend, Rank
from memcases.virtual_gpu.distributed.collective_calls import CollectiveCall
from memcases.virtual_gpu.values.known_values import keeping_all_bytes

_CLASSES = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl",
    "ProcessGroupNCCLLazy": "nccl",
}
# Methods that torch and libraries call on a backend, and that have no effect on memory.
_IGNORED = (
    *("_set_sequence_number_for_group", "_set_default_timeout", "set_timeout", "_add_ephemeral_timeout"),
    *("perform_nocolor_split", "_shutdown", "shutdown", "abort"),
)
_OBJECT_COLLECTIVES = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)


class _Facade:
    """A backend as torch's Python code sees it. Collectives never come here: they are ops."""

    kind = ""
    supports_splitting = supports_shrinking = False
    backend: GroupBackend

    def __init__(
        self, store: Any, rank: int, size: int, options: Any = None, device: Any = None, **others: Any
    ) -> None:
        self._rank, self._size, self.options = rank, size, options or SimpleNamespace()
        self.supports_coalescing = self.kind == "nccl"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return self.kind

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def eager_connect_single_device(self, device: Any) -> None:
        self.backend.connect(device)


class _Groups:
    """This rank's process groups. Each public method wraps a function of torch's, which it takes first."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # Each group's backends, by the type of device; and each group, by its address.
        self._facades: dict[Any, dict[str, _Facade]] = {}
        self._groups: dict[int, Any] = {}
        self._batches: dict[Any, c10d_ops.Batch] = {}
        self._has_kernels = False

    def register(self, register: Any, group: Any, device: Any, kind: Any, facade: Any = None) -> None:
        if not isinstance(facade, _Facade):
            register(group, device, kind, facade)
            return
        if not self._has_kernels:
            self._take_over()
        if not (c10d.is_initialized() or group in self._facades):
            self._rank.join(facade.rank(), facade.size())
        facades = self._facades.setdefault(group, {})
        serves_another_device = facade in facades.values()
        facades[device.type] = facade
        boxed = c10d_ops.boxed(group)
        c10d_ops.set_backend(boxed, device, kind, facade, serves_another_device=serves_another_device)
        if serves_another_device:
            return
        self._groups[c10d_ops.identify(boxed)] = group
        facade.backend = GroupBackend(self._rank, facade.kind, facade.size(), functools.partial(_identify, group))
        is_lazy = type(facade).__name__.endswith("Lazy") or getattr(facade.options, "lazy_init", False)
        if (gpu := getattr(group, "bound_device_id", None)) and not is_lazy:
            facade.backend.connect(gpu)

    def find(self, find: Any, group: Any, device: Any) -> Any:
        return self._facades.get(group, {}).get(torch.device(device).type) or find(group, device)

    def start_batch(self, start: Any, group: Any, device: Any) -> None:
        if group in self._facades:
            self._batches[group] = c10d_ops.Batch()
        else:
            start(group, device)

    def end_batch(self, end: Any, group: Any, *arguments: Any) -> Any:
        return self._batches.pop(group) if group in self._batches else end(group, *arguments)

    def initialize(self, initialize: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(*arguments, **keywords)
        if facades := self._facades.get(c10d.group.WORLD):
            if all(facade.kind == "nccl" for facade in facades.values()):
                self._rank.require_one_gpu_per_rank()
            self._rank.wait_for_all()

    def destroy(self, destroy: Any, *arguments: Any, **keywords: Any) -> None:
        destroy(*arguments, **keywords)
        for address, group in list(self._groups.items()):
            if group not in c10d._world.pg_map:
                del self._groups[address]
                for facade in self._facades.pop(group).values():
                    facade.backend.close()
        if self._has_kernels and self._rank.profiler.is_first and not c10d.is_initialized():
            self._rank.world.leave()

    def _take_over(self) -> None:
        devices, self._has_kernels = self._rank.gpu.devices, True
        devices.backend.claim_collectives()
        c10d_ops.replace_collectives(self._carry_out, lambda op: refusal(devices.assume, op, "Use another collective."))

    def _carry_out(self, address: int, call: CollectiveCall, device: Any, gpu: int | None) -> Any:
        group = self._groups.get(address)
        if group is None:
            return c10d_ops.work_of(self._rank.start_alone(call, device))
        if not (facade := self._facades[group].get(device.type)):
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        if call.kind == "barrier":
            bound = getattr(group, "bound_device_id", None)
            device = facade.backend.barrier_device(bound.index if gpu is None and bound else gpu)
        batch = self._batches.get(group)
        work = c10d_ops.work_of(facade.backend.start(call, device, batch is not None))
        if batch:
            batch.works.append(work)
        return work


def replace_backends(rank: Rank) -> None:
    groups, native = _Groups(rank), torch._C._distributed_c10d
    alone = refusal(rank.gpu.devices.assume, "a backend that is used without its group", "Use new_group.")
    for name, kind in _CLASSES.items():
        if (
            name in ("ProcessGroupGloo", "ProcessGroupNCCL")
            or rank.gpu.devices.release >= torch_versions.NCCL_REWRITTEN
        ):
            options = getattr(getattr(native, name, None), "Options", SimpleNamespace)
            members = {
                **dict.fromkeys(_IGNORED, lambda *arguments: None),
                **dict.fromkeys(("allreduce", "allgather", "broadcast", "barrier", "send", "recv"), alone),
                **{"kind": kind, "Options": options, "_Options": options},
            }
            _replace_everywhere(name, type(name, (_Facade,), members))
    patches.replace(c10d, "_NCCL_AVAILABLE", True)
    # These two would wait for every rank, or open sockets. Our own checks are stricter than the wrapper's.
    patches.replace(c10d, "_store_based_barrier", lambda *arguments, **keywords: None)
    patches.replace(c10d, "_create_process_group_wrapper", lambda wrapped_pg, **others: wrapped_pg)
    methods: dict[str, Callable[..., Any]] = {
        "_register_backend": groups.register,
        "_get_backend": groups.find,
        "_start_coalescing": groups.start_batch,
        "_end_coalescing": groups.end_batch,
    }
    for name, method in methods.items():
        patches.wrap(native.ProcessGroup, name, functools.partial(_around, method))
    functions: dict[str, Callable[..., Any]] = {
        "init_process_group": groups.initialize,
        "destroy_process_group": groups.destroy,
        "split_group": _split,
        **dict.fromkeys(_OBJECT_COLLECTIVES, _pass_objects),
    }
    for name, function in functions.items():
        if hasattr(c10d, name):
            _replace_everywhere(name, _around(function, getattr(c10d, name)))


def _replace_everywhere(name: str, value: Any) -> None:
    meshes = sys.modules.get("torch.distributed.device_mesh")
    for owner in (c10d, torch.distributed, *([meshes] if hasattr(meshes, name) else [])):
        patches.replace(owner, name, value)


def _around(function: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(original, *arguments, **keywords)

    return call


def _identify(group: Any) -> tuple[Sequence[int], str]:
    return list(c10d._world.pg_group_ranks[group]), c10d._world.pg_names[group]


def _pass_objects(collective: Any, *arguments: Any, **keywords: Any) -> Any:
    with keeping_all_bytes():
        return collective(*arguments, **keywords)


def _split(split: Any, parent_pg: Any = None, split_ranks: Any = None, *others: Any, **options: Any) -> Any:
    """Replace split_group with new_group. Deriving a communicator from its parent's saves time, but no memory."""
    parent = parent_pg or c10d.group.WORLD
    members = c10d.get_process_group_ranks(parent)
    ours = next((places for places in split_ranks if parent.rank() in places), split_ranks[0])
    backend = options.get("backend") or c10d.get_backend(parent)
    return c10d.new_group([members[place] for place in ours], backend=backend, group_desc=options.get("group_desc"))
