"""vLLM's sleep mode on virtual GPUs: the weights and the KV cache have private pools, whose pages it can give back.

As on a real GPU, torch's statistics go on counting them while vLLM sleeps.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections import Counter
from typing import Any, Iterator, Sequence

from memcases.adapters import when_imported
from memcases.adapters.vllm_engine import can_adapt
from memcases.allocator.blocks import LIVE
from memcases.profiler.profiler import Profiler
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.graph_pools import Pools

_ASLEEP = (
    "While vLLM sleeps, others can use its memory, but the peak still counts it, as torch's statistics do. So the "
    "headroom can be larger than it says. The host's copy of the weights isn't counted (first at {here})."
)


@when_imported("vllm.device_allocator.cumem")
def _mock_allocator(cumem: Any, profiler: Profiler) -> None:
    if isinstance(profiler.gpus, VirtualDevices) and can_adapt(profiler, cumem, "CuMemAllocator.get_instance"):
        allocator = _SleepingAllocator(profiler.gpus)
        cumem.CuMemAllocator.get_instance = staticmethod(lambda: allocator)


class _SleepingAllocator:
    """A mock of vLLM's CuMemAllocator. A tag names what a pool is for."""

    def __init__(self, devices: VirtualDevices) -> None:
        self._devices, self._pools = devices, Pools(devices)
        self._awake: Counter[str] = Counter()
        self._asleep: Counter[str] = Counter()

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str = "default") -> Iterator[None]:
        import torch

        device, pool = self._devices.backend.get_device(), torch.cuda.graph_pool_handle()[1]
        thread = threading.get_ident()
        self._pools.begin(device, pool, lambda stream: threading.get_ident() == thread)
        try:
            yield
        finally:
            self._pools.end(device, pool)
        # vLLM unmaps the segments that have become empty, since torch would keep them.
        for segment in self._devices.allocator(device).private_segments(pool):
            size = sum(block.size for block in segment)
            if any(block.state == LIVE for block in segment):
                self._awake[tag] += size
            else:
                self._take(-size)

    def get_current_usage(self) -> int:
        return sum((self._awake + self._asleep).values())

    def sleep(self, offload_tags: object = None) -> None:
        self._devices.assume("vllm-sleep", _ASLEEP)
        self._take(-sum(self._awake.values()))
        self._asleep += self._awake
        self._awake.clear()
        gc.collect()
        self._devices.empty_cache()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        for tag in [each for each in self._asleep if tags is None or each in tags]:
            self._take(self._asleep[tag])
            self._awake[tag] += self._asleep.pop(tag)

    def _take(self, size: int) -> None:
        # A shortened call wouldn't repeat this.
        self._devices.has_used_malloc = True
        self._devices.take_outside(self._devices.backend.get_device(), size, "cuda_malloc")
