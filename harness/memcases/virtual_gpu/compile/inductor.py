"""Hooks into Inductor, the half of torch.compile that turns graphs into Triton kernels and a Python wrapper.

The wrapper makes and frees every tensor, and runs unchanged. The kernels allocate nothing, so none is built or run.
`patch_inductor` lists the patches.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any, Callable, ContextManager, Sequence

import torch

from memcases.patching import dispatcher, patches
from memcases.virtual_gpu.compile.dynamo import Hooks
from memcases.virtual_gpu.device.block_tags import Request
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.kernel_plans import TAKE
from memcases.virtual_gpu.device.unsupported import stop
from memcases.virtual_gpu.values.known_values import KnownValues

_TUNED = (
    "Inductor's autotuning takes its memory as with a cold cache, but every candidate is as quick as the next, so the "
    "first one wins (first at {here})."
)
_PADDED = (
    "Inductor pads a misaligned matrix product if that proves quicker. Here it always does, which takes more memory "
    "(first at {here})."
)
_TUNER = (
    *("precompile", "run", "bench", "coordinate_descent_tuning"),
    *("copy_args_to_cpu_if_needed", "restore_args_from_cpu"),
)


def patch_inductor(
    devices: VirtualDevices, cache: Path, lowering: Callable[[int, bool], ContextManager[None]]
) -> Hooks:
    """Add every patch. `lowering` is given each graph's number of nodes, and whether it is of a backward pass."""
    hooks = Hooks()

    def add(module: str, needs: Sequence[str], action: Callable[..., None], *arguments: Any) -> None:
        hooks.add(f"torch._inductor.{module}", needs, functools.partial(action, *arguments))

    add("runtime.cache_dir_utils", ("cache_dir", "default_cache_dir"), _keep_cache_in, cache)
    add("remote_cache", ("create_cache", "RedisRemoteCache"), _use_no_remote_cache)
    add("config", (), _configure)
    add("async_compile", ("get_compile_threads",), lambda pool: patches.replace(pool, "get_compile_threads", lambda: 1))
    add("compile_fx", ("fx_codegen_and_compile",), _announce_graphs, lowering)
    add("runtime.triton_heuristics", [f"CachingAutotuner.{name}" for name in _TUNER], _build_nothing, devices)
    add("runtime.benchmarking", ("TritonBenchmarker.benchmark_gpu",), _time_nothing, devices)
    add("fx_passes.pad_mm", ("_skip_do_bench_times", "set_cached_should_pad"), _always_pad, devices)
    hooks.add("torch._C", ("_dynamo.guards._empty_strided_cuda",), lambda _: _allocate_on_virtual_gpus(devices))
    _exchange_no_artifacts()
    return hooks


def _configure(config: Any) -> None:
    config.compile_threads = 1
    # With equal timings, one fused kernel would always beat cuBLAS and a second. That needs less, so don't count on it.
    # Later versions have renamed the setting, and warn of its old name.
    is_renamed = hasattr(config, "benchmark_template_fusion")
    setattr(config, "benchmark_template_fusion" if is_renamed else "benchmark_epilogue_fusion", False)


def _keep_cache_in(folder: Path, cache_utils: Any) -> None:
    """Keep Inductor's cache in `folder`, since a later run on a real GPU would trust its made-up timings.

    The environment variables that name a cache folder are ignored, because a script may set them.
    """

    def cache_dir() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    patches.replace(cache_utils, "cache_dir", cache_dir)
    patches.replace(cache_utils, "default_cache_dir", cache_dir)


def _use_no_remote_cache(caches: Any) -> None:
    def only_local(create: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: (
            create(*arguments, **keywords) if keywords.get("local_cache_cls") else None
        )

    patches.wrap(caches, "create_cache", only_local)


def _exchange_no_artifacts() -> None:
    """Disable cache artifacts, with which later versions export their caches for another machine to load."""

    def no_artifacts(*serialized: bytes) -> Any:
        return importlib.import_module("torch.compiler._cache").CacheInfo()

    if hasattr(torch.compiler, "save_cache_artifacts"):
        patches.replace(torch.compiler, "save_cache_artifacts", lambda: (b"", no_artifacts()))
        patches.replace(torch.compiler, "load_cache_artifacts", no_artifacts)


def _announce_graphs(lowering: Callable[[int, bool], ContextManager[None]], compiler: Any) -> None:
    def announced(lower: Callable[..., Any]) -> Callable[..., Any]:
        def announce_and_lower(module: Any, *arguments: Any, **keywords: Any) -> Any:
            with lowering(len(module.graph.nodes), bool(keywords.get("is_backward"))):
                return lower(module, *arguments, **keywords)

        return announce_and_lower

    patches.wrap(compiler, "fx_codegen_and_compile", announced)


class _Launcher:
    """A mock launcher for one autotuning candidate of a kernel. What it writes becomes unknown."""

    n_regs, n_spills, shared = 1, 0, 0
    store_cubin, cache_hash = False, None

    def __init__(self, kernel: Any, config: Any, devices: VirtualDevices) -> None:
        self.config, self._virtual_devices, self._values = config, devices, KnownValues(devices)
        # A generated kernel names its read-only arguments in_ptr. For a user's kernel, Dynamo has found the writes.
        self._is_written = [
            name in kernel.mutated_arg_names or not (kernel.custom_kernel or name.startswith("in_ptr"))
            for name, kind in kernel.triton_meta["signature"].items()
            if str(kind).startswith("*")
        ]

    def __call__(self, *arguments: Any, stream: int, **keywords: Any) -> None:
        tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)]
        is_clear = len(tensors) == len(self._is_written)
        for position, tensor in enumerate(tensors):
            if not is_clear or self._is_written[position]:
                self._values.forget(tensor)
        self._virtual_devices.backend.launch(stream)


def _build_nothing(devices: VirtualDevices, heuristics: Any) -> None:
    """Give kernels mock launchers. Inductor's autotuner still runs each one, on copies of what the kernel changes."""

    def precompile(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        if kernel.inductor_meta.get("store_cubin"):
            stop(
                devices.assume,
                "the virtual GPU doesn't model AOTInductor or cpp_wrapper, which launch kernels from C++. Use plain "
                "torch.compile.",
            )
        kernel.launchers = kernel.launchers or [_Launcher(kernel, config, devices) for config in kernel.configs]

    def descend(kernel: Any, launcher: _Launcher, *arguments: Any, **keywords: Any) -> _Launcher:
        if kernel.heuristic_type.name not in ("TEMPLATE", "USER_AUTOTUNE", "FIXED"):
            kernel.bench(launcher, *arguments, **keywords)
        launcher.config.found_by_coordesc = True
        return launcher

    class WithoutCopying(torch.overrides.TorchFunctionMode):  # type: ignore[misc]  # (torch has no types here)
        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            return arguments[0] if function.__name__ == "copy_" else function(*arguments, **(keywords or {}))

    def without_data(save: Callable[..., Any]) -> Callable[..., Any]:
        """Skip the copy of arguments that the GPU has no room to clone: it would fill the host with zeros."""

        def pretend_to_save(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            with WithoutCopying():
                return save(kernel, *arguments, **keywords)

        return pretend_to_save

    tuner = heuristics.CachingAutotuner
    patches.replace(tuner, "precompile", precompile)
    patches.replace(tuner, "coordinate_descent_tuning", descend)
    patches.wrap(tuner, "copy_args_to_cpu_if_needed", without_data)
    patches.replace(tuner, "restore_args_from_cpu", lambda kernel, copies: None)


def _time_nothing(devices: VirtualDevices, timers: Any) -> None:
    """Make all timings equal. adapters/triton.py does the same for Triton's timer.

    The real timer still runs, as few times as it can, because it allocates a buffer to flush the L2 cache.
    """

    def briefly(timer: Callable[..., Any]) -> Callable[..., Any]:
        def time_briefly(self: Any, function: Any, **keywords: Any) -> Any:
            devices.assume("autotune", _TUNED)
            times = timer(self, function, **{**keywords, "memory_warmup_iters": 0, "benchmark_iters": 1})
            return [1.0] * len(times) if isinstance(times, list) else 1.0

        return time_briefly

    if hasattr(timers, "InductorBenchmarker"):
        patches.wrap(timers.InductorBenchmarker, "benchmark_gpu", briefly)


def _always_pad(devices: VirtualDevices, padding: Any) -> None:
    patches.replace(padding, "_skip_do_bench_times", True)
    note = functools.partial(patches.preceded_by, lambda *verdict: devices.assume("padding", _PADDED))
    patches.wrap(padding, "set_cached_should_pad", note)


def _allocate_on_virtual_gpus(devices: VirtualDevices) -> None:
    """Replace Inductor's two ways of getting memory that call the real CUDA allocator directly."""

    def new_buffer(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
        if all(shape):
            size = (1 + sum((length - 1) * stride for length, stride in zip(shape, strides))) * dtype.itemsize
            step = (TAKE, 0, Request("compiled buffer", size, shape, dtype))
            devices.backend.hand_over(*devices.take(devices.backend.get_device(), (step,), 1))
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    patches.replace(torch._C._dynamo.guards, "_empty_strided_cuda", new_buffer)
    with dispatcher.replacing("inductor") as replace:
        replace("inductor::resize_storage_bytes_", _resize, "CUDA")


def _resize(tensor: Any, size: int) -> None:
    tensor.untyped_storage().resize_(size)
