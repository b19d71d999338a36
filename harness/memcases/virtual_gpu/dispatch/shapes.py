"""The shapes, strides and dtypes of an op's results, from torch's own meta kernels."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from memcases.patching import internals
from memcases.virtual_gpu.dispatch.op_table import Declaration, entry


def op_name(op: Any) -> str:
    """Return an op's name as results show it: without its overload, and with its namespace unless that is `aten`."""
    namespace, _, name = internals.schema_of(op).name.partition("::")
    return str(name if namespace == "aten" else internals.schema_of(op).name)


def entry_of(op: Any) -> Declaration:
    schema = internals.schema_of(op)
    return entry(f"{schema.name}.{schema.overload_name}" if schema.overload_name else schema.name)


def each(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to the leaves of an op's arguments or results."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([each(change, item) for item in value])
    if isinstance(value, dict):
        return {name: each(change, item) for name, item in value.items()}
    return change(value)


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def without_data(value: Any) -> Any:
    """Return an argument as a meta kernel takes it."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.Generator):
        return None
    return torch.device("meta") if isinstance(value, torch.device) else value


def call(op: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call `op` with what a kernel was given, where numbers may stand for tensors that torch had wrapped them in."""
    if not internals.takes_numbers_as_tensors(op_name(op)):
        arguments = list(arguments)
        for index, (formal, value) in enumerate(zip(internals.schema_of(op).arguments, arguments)):
            if isinstance(value, (bool, int, float, complex)) and str(formal.type) in ("Tensor", "Optional[Tensor]"):
                peers = list(tensors_in(arguments))
                peer = next((tensor for tensor in peers if tensor.dtype != torch.bool), peers[0])
                arguments[index] = torch.tensor(value, device="cpu").to(peer.device, torch.result_type(peer, value))
    return op(*arguments, **keywords)


def infer(op: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Run `op` on meta tensors. Raises NotImplementedError where torch can't tell the result without data."""
    try:
        return call(op, arguments, keywords)
    except NotImplementedError:
        if entry_of(op).loops_on_cpu:
            return internals.call_cpu_kernel(op, arguments, keywords)
        if meta_kernel := internals.python_meta_kernel(op):
            with contextlib.suppress(NotImplementedError):
                return meta_kernel(*arguments, **keywords)
        if "out" in keywords and (functional := internals.functional_form(op)):
            result = infer(functional, arguments, {name: each for name, each in keywords.items() if name != "out"})
            return keywords["out"].resize_(result.shape)
        raise


def on_zeros(op: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Run an op's CPU kernel on zeros, and keep only the shapes. This is the last resort without a meta kernel."""
    made: dict[int, Any] = {}

    def to_host(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        zeros = torch.empty_like(value, device="cpu").zero_()
        made[id(zeros)] = (value, zeros)
        return zeros

    result = call(op, each(to_host, arguments), each(to_host, keywords))
    for meta, zeros in made.values():
        if meta.shape != zeros.shape:
            meta.resize_(zeros.shape)
    return each(lambda value: made[id(value)][0] if id(value) in made else without_data(value), result)
