"""Make the plan of an op call whose shapes haven't been seen before.

`infer_plan` finds the results' shapes, usually from the op's meta kernel. `make_plan` then reads from the schema which
arguments are written, and runs the op's rule, if it has one, to list the allocations.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch

from memcases.patching import internals
from memcases.profiler.advise import effort
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.kernel_plans import Call, Output, Plan, Slot
from memcases.virtual_gpu.dispatch import shapes
from memcases.virtual_gpu.dispatch.shapes import entry_of, op_name
from memcases.virtual_gpu.values.known_values import is_small

# The most that on_zeros may be asked to hold in host memory.
_MOST_HOST_ELEMENTS = 1 << 27


def device_of(op: Any, tensors: Sequence[Any], keywords: dict[str, Any], devices: VirtualDevices) -> Any:
    """Return the GPU that a call runs on. Raises torch's own error if its tensors are on different devices."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), keywords.get("device"))
    if device is None or device.index is None:
        device = torch.device("cuda", devices.backend.get_device())
    if not entry_of(op).mixes_devices:
        for tensor in tensors:
            if tensor.device != device and (tensor.is_cuda or tensor.dim()):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {tensor.device}! (in {op_name(op)})"
                )
    return device


def infer_plan(op: Any, arguments: Any, keywords: dict[str, Any], devices: VirtualDevices) -> Plan:
    """Return the plan of a call. Raises NotImplementedError where the shapes of the results can't be known."""
    tensors = list(shapes.tensors_in((arguments, keywords)))
    device = device_of(op, tensors, keywords, devices)
    meta = shapes.each(shapes.without_data, (arguments, keywords))
    schema, entry = internals.schema_of(op), entry_of(op)
    in_place = all(result.alias_info for result in schema.returns) and op_name(op).endswith("_")
    if entry.results and not any(result.alias_info for result in schema.returns):
        result = entry.results(by_name(op, meta), devices.release)
    elif in_place and (not schema.returns or entry.returns_self):
        result = meta[0][0] if schema.returns else None
    else:
        try:
            result = shapes.infer(op, *meta)
        except NotImplementedError:
            if in_place and len(schema.returns) == 1:
                result = meta[0][0]
            elif sum(tensor.numel() for tensor in tensors) <= _MOST_HOST_ELEMENTS:
                result = shapes.on_zeros(op, *meta)
            else:
                raise
    return make_plan(op, tensors, meta, result, device, devices)


def make_plan(op: Any, tensors: Sequence[Any], copies: Any, result: Any, device: Any, devices: VirtualDevices) -> Plan:
    """Return the plan of a call whose result is known.

    `copies` are the arguments and keywords with which `op` gave `result`, on the host or as meta tensors.
    """
    entry, formals = entry_of(op), internals.schema_of(op).arguments
    named = by_name(op, copies)
    inputs = list(shapes.tensors_in(copies))
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}

    def among(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(positions[id(tensor)] for tensor in shapes.tensors_in([named[name] for name in names]))

    written = [formal for formal in formals if formal.alias_info and formal.alias_info.is_write]
    writes = among([formal.name for formal in written])
    unread = among([formal.name for formal in written if formal.kwarg_only or entry.overwrites])
    new: list[Any] = []

    def place(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if positions.get(id(value)) in writes:
            return Slot(False, positions[id(value)])
        new.append(value)
        return Slot(True, len(new) - 1)

    returns = internals.schema_of(op).returns
    if returns and len(returns) == len(writes) and all(returned.alias_info for returned in returns):
        slots = tuple(Slot(False, position) for position in writes)
        template = slots if len(slots) > 1 else slots[0]
    else:
        template = shapes.each(place, result)
    call = Call(op_name(op), named, new, devices.gpus.card, devices.release)
    if entry.rule:
        entry.rule(call)
    for assumption in call.assumptions.items():
        devices.assume(*assumption)
    steps = call.finish()
    if named.get("training", True):
        writes += among(entry.writes_in_training)
    reads = tuple(position for position in range(len(inputs)) if position not in unread)
    spent = None
    if effort.is_counting:
        moved = sum(map(effort.size_of, [*(inputs[position] for position in reads + writes), *new]))
        spent = effort.of_op(op, copies[0], copies[1], result, moved)
    return Plan(
        device=device.index,
        steps=steps,
        outputs=tuple(_output(tensor, "cpu" if at in call.on_host else device) for at, tensor in enumerate(new)),
        result=template,
        reads=reads,
        writes=writes,
        resizes=tuple((at, _output(inputs[at], device)) for at in writes if inputs[at].shape != tensors[at].shape),
        small=not entry.never_computed and all(is_small(tensor.numel(), tensor.dtype) for tensor in (*inputs, *new)),
        effort=spent,
    )


def by_name(op: Any, copies: Any) -> dict[str, Any]:
    """Return a call's arguments by name, with defaults. `copies` is a pair of arguments and keywords."""
    named = {formal.name: formal.default_value for formal in internals.schema_of(op).arguments}
    named.update(zip(list(named), copies[0]), **copies[1])
    return named


def _output(tensor: Any, device: Any) -> Output:
    return Output(tensor.shape, tensor.stride(), tensor.dtype, device)
