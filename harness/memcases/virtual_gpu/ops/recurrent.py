"""Memory rules for the ops through which nn.LSTM, nn.GRU and nn.RNN call cuDNN, from native/cudnn/RNN.cpp.

torch's own tensors are as in that file. The sizes of cuDNN's two spaces come from recurrent_spaces.py, and
cuda_api/recurrent_layers.py sends the layers here.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch

from memcases.allocator.torch_versions import TorchVersion
from memcases.virtual_gpu.device.kernel_plans import Call
from memcases.virtual_gpu.dispatch.kernels import PlannedKernel, VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import kernel, results, rule
from memcases.virtual_gpu.ops.recurrent_spaces import Recurrence

_FORWARD, _BACKWARD = "aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"
_planned = functools.lru_cache(None)(PlannedKernel)


def places(weights: Sequence[Any]) -> list[int]:
    """Return where each weight starts in cuDNN's flat buffer, which has all the matrices before the biases."""
    starts, end = [0] * len(weights), 0
    for position in sorted(range(len(weights)), key=lambda position: -weights[position].dim()):
        starts[position], end = end, end + weights[position].numel()
    return starts


def parts_of(flat: Any, weights: Sequence[Any]) -> list[Any]:
    """Return a tensor like each weight, in the storage of `flat`. To autograd they aren't views of it."""
    storage = flat.untyped_storage()
    return [flat.new_empty(0).set_(storage, start, weight.shape) for weight, start in zip(weights, places(weights))]


def flat_size(weights: Sequence[Any], per_layer: int) -> int:
    """Return the elements in the flat buffer, which has room for two biases even in a layer that has none."""
    missing = 0 if per_layer >= 4 else 2 * len(weights) // per_layer * weights[0].shape[0]
    return int(sum(weight.numel() for weight in weights) + missing)


def flat_copy(weights: Sequence[Any], per_layer: int, dtype: Any) -> tuple[Any, list[Any]]:
    """Return a new flat buffer, and the weights' copies in it."""
    flat = weights[0].new_zeros(flat_size(weights, per_layer), dtype=dtype)
    return flat, [part.copy_(weight) for part, weight in zip(parts_of(flat, weights), weights)]


@kernel("aten::_cudnn_rnn_flatten_weight.default")
def _flatten(gpu: VirtualGpu, weights: list[Any], per_layer: int, *sizes: Any) -> Any:
    flat, parts = flat_copy(weights, per_layer, weights[0].dtype)
    for weight, part in zip(weights, parts):
        weight.set_(part)
    return flat


@kernel(f"{_FORWARD}.default", never_computed=True)
def _run_forward(gpu: VirtualGpu, source: Any, weights: list[Any], per_layer: int, flat: Any, *others: Any) -> Any:
    """Follow the plan, and return the flat buffer too if there was one, which the op's schema doesn't say."""
    *made, new_flat = _planned(_FORWARD, gpu).without_shortcut(source, weights, per_layer, flat, *others)
    return (*made, new_flat if flat is None else flat)


@kernel(f"{_BACKWARD}.default", never_computed=True)
def _run_backward(gpu: VirtualGpu, source: Any, weights: list[Any], *others: Any) -> Any:
    """Follow the plan, and split the weights' gradients if they share one block."""
    *made, gradients = _planned(_BACKWARD, gpu).without_shortcut(source, weights, *others)
    return (*made, parts_of(gradients[0], weights) if len(gradients) == 1 else gradients)


@results(f"{_FORWARD}.default")
def _forward_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    source, hidden, cell = arguments["input"], arguments["hx"], arguments["cx"]
    for name, state in (("hx", hidden), ("cx", cell)):
        if state is not None and not state.is_contiguous():
            raise RuntimeError(f"rnn: {name} is not contiguous")
    layers = _recurrence(arguments)
    return (
        _sequence(arguments, layers.directions * hidden.shape[-1]),
        hidden.new_empty(hidden.shape),
        hidden.new_empty(0 if cell is None else cell.shape),
        source.new_empty(layers.reserve().size, dtype=torch.uint8),
        source.new_empty(layers.weights if arguments["weight_buf"] is None else 0),
    )


@rule(f"{_FORWARD}.default")
def _forward(call: Call) -> None:
    layers = _recurrence(call.arguments)
    call.contiguous(_by_step(call.arguments, call["input"]))
    call.outputs(0, 1, 2, 4)
    _take_workspace(call, layers, is_backward=False)
    call.output_in(3, *layers.reserve())
    call.assumptions["cudnn-recurrent"] = (
        "What cuDNN keeps for a recurrent layer's backward pass, and its workspace, are estimates (first at {here})."
    )


@results(f"{_BACKWARD}.default")
def _backward_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    if not arguments["train"]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    # Without biases, the weights' gradients are copied out of the flat buffer.
    likes = [arguments["weight_buf"]] if arguments["weight_stride0"] >= 4 else arguments["weight"]
    return (
        _sequence(arguments, arguments["input"].shape[-1]),
        *(state if state is None else state.new_empty(state.shape) for state in (arguments["hx"], arguments["cx"])),
        [like.new_empty(like.shape) for like in likes if arguments["output_mask"][3]],
    )


@rule(f"{_BACKWARD}.default")
def _backward(call: Call) -> None:
    layers, source = _recurrence(call.arguments), _by_step(call.arguments, call["input"])
    gradient = call["grad_output"]
    for given, like in (("grad_output", "output"), ("grad_hy", "hx"), ("grad_cy", "cx")):
        if call[given] is None and call[like] is not None:
            call.like(call[like])
    if gradient is None:
        gradient = call["output"].new_empty(call["output"].shape)
    first_weight = 2 if call["cx"] is None else 3
    with call.scope():
        call.contiguous(source, _by_step(call.arguments, gradient))
        call.outputs(0)
        call.contiguous(call["grad_hy"], call["grad_cy"])
        call.outputs(*range(first_weight))
        _take_workspace(call, layers, is_backward=True)
    if call["output_mask"][3]:
        call.contiguous(source)
        if len(call.results) == first_weight + 1:
            call.outputs()
        else:
            call.like(call["weight_buf"])
        _take_workspace(call, layers, is_backward=True)


def _take_workspace(call: Call, layers: Recurrence, *, is_backward: bool) -> None:
    # A CPU build of torch reports no cuDNN version, and is assumed to have the newest.
    has_cudnn_9 = (torch.backends.cudnn.version() or 90000) >= 90000
    space = layers.workspace(is_backward=is_backward, has_cudnn_9=has_cudnn_9, capability=call.card.capability)
    call.workspace("cuDNN's recurrent", space.size, kept=False, margin=space.margin)


def _by_step(arguments: dict[str, Any], sequence: Any) -> Any:
    """Return a sequence with its steps first, as cuDNN takes it. A packed one has them so."""
    return sequence.transpose(0, 1) if arguments["batch_first"] and not arguments["batch_sizes"] else sequence


def _sequence(arguments: dict[str, Any], width: int) -> Any:
    """Return a new sequence as long as the input. It lies in memory by step, whichever dimension comes first."""
    source = _by_step(arguments, arguments["input"])
    return _by_step(arguments, source.new_empty(*source.shape[:-1], width))


def _recurrence(arguments: dict[str, Any]) -> Recurrence:
    source, packed = _by_step(arguments, arguments["input"]), arguments["batch_sizes"]
    steps, batch = (len(packed), packed[0]) if packed else source.shape[:2]
    return Recurrence(
        mode=arguments["mode"],
        inputs=source.shape[-1],
        width=arguments["hidden_size"],
        projection=arguments["proj_size"],
        layers=arguments["num_layers"],
        directions=1 + arguments["bidirectional"],
        weights=flat_size(arguments["weight"], arguments["weight_stride0"]),
        steps=steps,
        batch=batch,
        tokens=source.shape[:-1].numel(),
        element_size=source.element_size(),
        is_packed=bool(packed),
        is_training=arguments["train"],
        has_dropout=arguments["train"] and arguments["dropout"] > 0 and arguments["num_layers"] > 1,
    )
