"""Find the moment at which real torch would initialize CUDA, since that is when it reads the allocator's settings.

On a virtual GPU torch.cuda is initialized from its import on. It still calls `_lazy_init` wherever it needs CUDA.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

import torch

from memcases.patching import patches
from memcases.virtual_gpu.device.gpus import VirtualDevices

# Until CUDA is initialized, the first of these queues its work, such as seeding, and the second reports nothing.
_NEVER_INITIALIZE = ("_lazy_call", "memory_stats_as_nested_dict")
# Until then, DeviceMesh picks the rank's GPU, and vLLM forks its workers, so that a script needs no main guard.
_NEED_THE_TRUTH = ("torch.distributed.device_mesh", "vllm.")


def read_settings_at_init(devices: VirtualDevices) -> None:
    thread = threading.local()

    def initializing(function: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(function)
        def lazy_init() -> None:
            function()
            if not getattr(thread, "is_exempt", False):
                devices.read_settings()

        return lazy_init

    def exempt(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            before, thread.is_exempt = getattr(thread, "is_exempt", False), True
            try:
                return function(*arguments, **keywords)
            finally:
                thread.is_exempt = before

        return call

    def truthful(function: Callable[[], bool]) -> Callable[[], bool]:
        @functools.wraps(function)
        def is_initialized() -> bool:
            needs_truth = str(sys._getframe(1).f_globals.get("__name__")).startswith(_NEED_THE_TRUTH)
            return function() and (devices.is_initialized or not needs_truth)

        return is_initialized

    patches.wrap(torch.cuda, "is_initialized", truthful)
    wrappers: dict[str, patches.Wrapper] = {"_lazy_init": initializing, **dict.fromkeys(_NEVER_INITIALIZE, exempt)}
    # These modules import the functions by name.
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        for name, wrapper in wrappers.items():
            if hasattr(module, name):
                patches.wrap(module, name, wrapper)
