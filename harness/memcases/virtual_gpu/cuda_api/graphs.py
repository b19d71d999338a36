"""The parts of torch._C behind torch.cuda.CUDAGraph, and behind torch.compile's mode `reduce-overhead`.

These only adapt torch's signatures. device/graph_pools.py models the memory.
"""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any, Callable, Sequence, Tuple

from memcases.patching import patches, torch_versions
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.graph_pools import Capture, Checkpoint, Pools
from memcases.virtual_gpu.device.unsupported import refusal

# torch names a pool by two numbers. Ours are all of the form (0, number).
_PoolId = Tuple[int, int]
_ADVICE = "Run without them."


def replace_graphs(native: Any, devices: VirtualDevices) -> None:
    backend, pools = devices.backend, Pools(devices)

    def begin_for_stream(device: int, pool: _PoolId) -> None:
        current = backend.get_stream(device)
        pools.begin(device, pool[1], lambda stream: stream == current)

    def begin_for_thread(device: int, pool: _PoolId) -> None:
        current = threading.get_ident()
        pools.begin(device, pool[1], lambda stream: threading.get_ident() == current)

    def end(device: int, pool: _PoolId) -> None:
        pools.end(device, pool[1])

    def has_only(device: int, pool: _PoolId, addresses: set[int]) -> bool:
        return {block.address for block in pools.live(device, pool[1])} == set(addresses)

    def restore(device: int, checkpoint: Checkpoint, stale: Sequence[int], new_owners: Sequence[int]) -> None:
        for storage in stale:
            backend.disown_block(storage)
        pools.restore(device, checkpoint)
        for storage in new_owners:
            backend.own_block(storage)

    for name, function in {
        "_CUDAGraph": _graph_class(devices, pools),
        "_graph_pool_handle": lambda: (0, pools.new()),
        "_cuda_isCurrentStreamCapturing": lambda: pools.is_capturing(),
        "_cuda_beginAllocateCurrentStreamToPool": begin_for_stream,
        "_cuda_endAllocateCurrentStreamToPool": end,
        "_cuda_beginAllocateCurrentThreadToPool": begin_for_thread,
        "_cuda_endAllocateToPool": lambda device, pool: end(device, pool),
        "_cuda_releasePool": lambda device, pool: pools.release(device, pool[1]),
        "_cuda_checkPoolLiveAllocations": has_only,
        "_cuda_getCheckpointState": lambda device, pool: pools.checkpoint(device, pool[1]),
        "_cuda_setCheckpointPoolState": restore,
        "_cuda_cudaCachingAllocator_raw_delete": lambda address: devices.free([address]),
        "_has_Standard_Deleter": lambda storage: backend.owns_block(storage),
        "_free_And_Remove_DeleterFn": lambda storage: backend.disown_block(storage),
    }.items():
        patches.replace(native, name, function)


def _graph_class(devices: VirtualDevices, pools: Pools) -> type:
    """Return our replacement for torch._C._CUDAGraph."""
    # The generator's seed and offset, which stay on a GPU while it has a graph.
    seeds: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()

    def new_seed() -> Any:
        torch = sys.modules["torch"]
        return torch.empty(1, dtype=torch.int64, device="cuda")

    def shared_seeds() -> list[Any]:
        keys = [(devices.backend.get_device(), part) for part in range(2)]
        return [seeds[key] if key in seeds else seeds.setdefault(key, new_seed()) for key in keys]

    class Graph:
        _capture: Capture | None = None
        _has_graph_exec = False
        # In versions that pass this, a capture has that many seed pairs of its own instead, and keeps none after.
        _spare_pairs: int | None = None

        def __new__(cls, keep_graph: bool = False, num_rng_states: int | None = None) -> Any:
            if devices.release < torch_versions.FIRST_MODELLED_GRAPHS:
                first = ".".join(map(str, torch_versions.FIRST_MODELLED_GRAPHS))
                refusal(devices.assume, f"CUDA graphs before torch {first}", _ADVICE)()
            graph = super().__new__(cls)
            graph._spare_pairs = num_rng_states
            return graph

        def capture_begin(self, pool: _PoolId | None = None, **options: Any) -> None:
            if self._capture:
                raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
            pairs = self._spare_pairs
            self._seeds = shared_seeds() if pairs is None else [new_seed() for _ in range(2 * pairs)]
            self._capture = Capture(pools, devices, pool[1] if pool else pools.new())
            self._release = weakref.finalize(self, self._capture.release)

        def capture_end(self) -> None:
            self._captured("capture_end").end()
            if self._spare_pairs:
                self._seeds = []

        capture_end_pre = capture_end

        def instantiate(self) -> None:
            self._has_graph_exec = True

        def replay(self) -> None:
            self._captured("replay").replay()

        def pool(self) -> _PoolId:
            return 0, self._captured("pool").pool

        def pools(self) -> list[_PoolId]:
            return [Graph.pool(self)]

        def reset(self) -> None:
            if self._capture:
                self._release()
            self._capture, self._has_graph_exec, self._seeds = None, False, []

        def _get_rng_state_buffers(self) -> list[Any]:
            return []

        def _captured(self, call: str) -> Capture:
            if not self._capture:
                raise RuntimeError(f"Called CUDAGraph::{call} without a preceding successful capture.")
            return self._capture

    def nothing(*arguments: Any) -> None:
        return None

    refuse: Callable[..., Any] = refusal(devices.assume, "CUDA graphs' conditional nodes and raw handles", _ADVICE)
    for name in ("capture_end_post", "register_generator_state", "enable_debug_mode"):
        setattr(Graph, name, nothing)
    for name in ("get_currently_capturing_graph", "raw_cuda_graph", "raw_cuda_graph_exec", "debug_dump"):
        setattr(Graph, name, refuse)
    return Graph
