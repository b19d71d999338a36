"""Put our kernels on the CUDA dispatch key, in place of torch's and other libraries' own."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Callable

import torch

from memcases.patching import dispatcher, patches
from memcases.virtual_gpu import ops
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.unsupported import NEEDS_HOST_CODE, refusal
from memcases.virtual_gpu.dispatch.kernels import PlannedKernel, VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import UNDECLARED, Declaration, entry
from memcases.virtual_gpu.values.known_values import KnownValues
from memcases.virtual_gpu.values.placeholders import Placeholders

# The spare dispatch key that native/interpreter.h sends calls to.
_CALLED_BY_BACKEND = "PrivateUse3"
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_COMPOSITE = ("CompositeImplicitAutograd", *_EXPLICIT)


def register_kernels(gpu: VirtualGpu) -> None:
    """Replace every `aten` op that a GPU would run. Extensions keep their kernels, if their host code can run."""
    for file in sorted(Path(ops.__file__).parent.glob("[!_.]*.py")):
        importlib.import_module(f"{ops.__name__}.{file.stem}")
    backend = gpu.devices.backend
    ours = dispatcher.lasting_library("memcases", "DEF")
    ours.define("raise_pending() -> ()")
    ours.impl("raise_pending", backend.raise_pending, _CALLED_BY_BACKEND)
    with dispatcher.replacing("aten") as replace:
        backend.claim_device(gpu.devices.allocate_for_torch, gpu.devices.record_stream, gpu.values.move)
        for overload, known in _overloads("aten"):
            if not _replace_as_declared(overload, known, gpu, replace) and _has_own_cuda_kernel(overload, known):
                replace(overload, kernel := PlannedKernel(overload, gpu), _CALLED_BY_BACKEND)
                has_cuda_kernel = backend.add_shortcut(overload.partition("::")[2].encode())
                kernel.has_host_code = has_cuda_kernel and backend.runs_host_code
    if not backend.runs_host_code:
        _refuse_extensions(gpu.devices)


def take_over(namespace: str, devices: VirtualDevices) -> None:
    """Replace each op of a library that has an entry in the op table. Call it once the library has defined them.

    Their plans are cached like any other, but each call goes through Python: native/shortcut.h serves only `aten`.
    """
    values = KnownValues(devices)
    gpu = VirtualGpu(devices, values, Placeholders(devices, values))
    with dispatcher.replacing(namespace) as replace:
        for overload, known in _overloads(namespace):
            if known is not UNDECLARED and not _replace_as_declared(overload, known, gpu, replace):
                replace(overload, PlannedKernel(overload, gpu).without_shortcut, "CUDA")


def _overloads(namespace: str) -> list[tuple[str, Declaration]]:
    prefix = f"{namespace}::"
    return [(name, entry(name)) for name in dispatcher.overload_names() if name.startswith(prefix)]


def _replace_as_declared(overload: str, known: Declaration, gpu: VirtualGpu, replace: Callable[..., None]) -> bool:
    """Register the op table's kernels for an op. Return whether that covers it, so that it needs no PlannedKernel."""
    if known.meta and not dispatcher.has_kernel(overload, "Meta"):
        replace(overload, known.meta, "Meta")
    is_left = (
        known.unless_composite
        and dispatcher.has_kernel(overload, *_EXPLICIT)
        and not dispatcher.has_kernel(overload, "CUDA")
    )
    if known.kernel and not is_left:
        replace(overload, functools.partial(known.kernel, gpu), "CUDA")
    return known.in_backend or known.kernel is not None


def _refuse_extensions(devices: VirtualDevices) -> None:
    """Replace the CUDA kernels that each C++ extension registers, as it loads. An adapter may then take them over."""

    def load_and_disarm(load: Callable[[str], None], path: str) -> None:
        before = set(dispatcher.overload_names())
        load(path)
        for op in set(dispatcher.overload_names()) - before:
            if dispatcher.has_kernel(op, "CUDA", "CPU"):
                with dispatcher.replacing(op.partition("::")[0]) as replace:
                    replace(op, refusal(devices.assume, f"the extension's op {op}", NEEDS_HOST_CODE), "CUDA")

    patches.wrap(torch.ops, "load_library", lambda load: functools.partial(load_and_disarm, load))


def _has_own_cuda_kernel(overload: str, known: Declaration) -> bool:
    """Return whether a CUDA build has a kernel for the op. In a CPU build, this is inferred from its other kernels."""
    if known.taken_whole or dispatcher.has_kernel(overload, "CUDA", "CPU"):
        return True
    return dispatcher.has_any_kernel(overload) and not dispatcher.has_kernel(overload, *_COMPOSITE)
