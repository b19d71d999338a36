"""Triton on virtual GPUs: kernels allocate nothing, so none is compiled or launched.

A launch only marks what the kernel writes as unknown. The autotuner runs unchanged, but all its timings are equal, and
its cache is kept in the run's scratch folder.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from memcases.adapters import when_imported
from memcases.profiler.advise import effort
from memcases.profiler.profiler import Profiler
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.unsupported import missing_hooks, moved_hooks, refusal

_LAUNCHED = (
    "Triton kernels aren't compiled or run: what they write is unknown, and one that a real GPU would reject passes "
    "(the first is {name}, at {here})."
)
_TUNED = (
    "Autotuning takes its memory as on a GPU with a cold cache, but every candidate is as quick as the next, so the "
    "first one wins (first at {here})."
)
_HOOKS = ("runtime.jit.JITFunction.run|_make_launcher", "runtime.jit.JITFunction.__getitem__", "testing.do_bench")


@when_imported("triton")
def _mock_launches(triton: ModuleType, profiler: Profiler) -> None:
    # Any folder of that name can be imported.
    if profiler.job.gpu != "virtual" or not hasattr(triton, "jit"):
        return
    if missing := missing_hooks(triton, *_HOOKS):
        refuse = moved_hooks(profiler.assume, f"Triton {triton.__version__}", missing, "Use an older Triton")
        # torch imports Triton for programs that never launch a kernel, so wait for one if there is a way to.
        if "__getitem__" not in dir(getattr(triton, "JITFunction", None)):
            refuse()
        triton.JITFunction.__getitem__ = refuse
        return

    def run(kernel: Any, /, *arguments: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> Any:
        profiler.assume("triton", _LAUNCHED.replace("{name}", kernel.fn.__name__))
        compiled = _Compiled(kernel, profiler)
        if not warmup:
            compiled.launch(*arguments, **keywords)
        return compiled

    kernels = triton.runtime.jit.JITFunction
    kernels.run = run
    # Up to 2.1, each kernel makes a `run` of its own.
    kernels._make_launcher = lambda kernel: functools.partial(run, kernel)
    _mock_driver(profiler)


class _Compiled:
    """A mock compiled kernel. Programs work out from it how many blocks fit on a multiprocessor, and relaunch it."""

    n_regs, n_spills, shared = 1, 0, 1
    metadata = SimpleNamespace(shared=shared)

    def __init__(self, kernel: Any, profiler: Profiler) -> None:
        self._kernel, self._profiler = kernel, profiler

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return self.launch

    def launch(self, /, *arguments: Any, **keywords: Any) -> None:
        from memcases.virtual_gpu.values.triton_writes import forget_writes

        kernel, devices = self._kernel, self._profiler.gpus
        assert isinstance(devices, VirtualDevices)
        devices.triton_launches += 1
        for hook in getattr(kernel, "pre_run_hooks", ()):
            hook(*arguments, **keywords)
        effort.spent["Triton"] += 1
        forget_writes(devices, kernel, {**dict(zip(kernel.arg_names, arguments)), **keywords})

    def _init_handles(self) -> None:
        return None


def _mock_driver(profiler: Profiler) -> None:
    """Mock Triton's driver, which would build a C file against libcuda. Some versions load it by path, with no name."""
    backends = getattr(sys.modules.get("triton.backends"), "backends", {})
    if "nvidia" in backends:
        backends["nvidia"].driver.__init__.__globals__["CudaUtils"] = functools.partial(_Driver, profiler)
    elif driver := sys.modules.get("triton.runtime.driver"):
        vars(driver)["CudaUtils"] = functools.partial(_Driver, profiler)


class _Driver:
    """A mock of the driver's CudaUtils, which supports only `get_device_properties`."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler

    def get_device_properties(self, device: int) -> dict[str, int]:
        assert self._profiler.job.gpus
        gpu = self._profiler.job.gpus.card
        return {
            "max_shared_mem": gpu.shared_memory_per_block,
            "max_num_regs": gpu.registers_per_multiprocessor,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": 32,
            "sm_clock_rate": gpu.core_mhz * 1000,
            "mem_clock_rate": gpu.memory_mhz * 1000,
            "mem_bus_width": gpu.bus_bits,
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        advice = "Launch kernels as kernel[grid](...)."
        return refusal(self._profiler.assume, f"the call {name} of Triton's driver", advice)


@when_imported("triton.testing")
def _time_nothing(testing: ModuleType, profiler: Profiler) -> None:
    """Make all timings equal. The real timers still run briefly, since they allocate a buffer to flush the L2 cache."""

    def briefly(timer: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(timer)

        @functools.wraps(timer)
        def time_briefly(*arguments: Any, **keywords: Any) -> Any:
            profiler.assume("autotune", _TUNED)
            call = signature.bind(*arguments, **keywords)
            call.arguments.update({name: 0 for name in ("warmup", "rep") if name in signature.parameters})
            times = timer(*call.args, **call.kwargs)
            return type(times)(1.0 for _ in times) if isinstance(times, (list, tuple)) else 1.0

        return time_briefly

    for name in ("do_bench", "do_bench_cudagraph"):
        if profiler.job.gpu == "virtual" and hasattr(testing, name):
            setattr(testing, name, briefly(getattr(testing, name)))


@when_imported("triton.runtime.cache")
def _keep_cache_apart(cache: ModuleType, profiler: Profiler) -> None:
    """Keep Triton's cache in the run's scratch folder, since a run on a real GPU would trust its made-up timings.

    The user's settings for a cache folder or a remote cache are ignored.
    """

    def in_scratch(key: str) -> Any:
        manager = object.__new__(cache.FileCacheManager)
        folder = profiler.job.scratch / "triton" / str(profiler.events.process) / key
        folder.mkdir(parents=True, exist_ok=True)
        vars(manager).update(key=key, cache_dir=str(folder), lock_path=str(folder / "lock"))
        return manager

    if profiler.job.gpu == "virtual":
        vars(cache)["get_cache_manager"] = in_scratch
