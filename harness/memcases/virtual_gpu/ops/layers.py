"""Memory rules for dropout, softmax, normalization, losses, pooling, and the cells of recurrent layers.

A `@rule` allocates in the CUDA kernel's order: `call.outputs()` takes the results, and `call.contiguous()` copies the
tensors that aren't contiguous. A `@results` function shapes the outputs where torch's meta kernel is missing or follows
the CPU. A docstring that is only a path names the rule's source in PyTorch.
"""

from __future__ import annotations

from typing import Any

import torch

from memcases.allocator.torch_versions import TorchVersion
from memcases.patching import torch_versions
from memcases.virtual_gpu.device.kernel_plans import Call, accumulator_size
from memcases.virtual_gpu.dispatch.op_table import declare, results, rule
from memcases.virtual_gpu.ops.reductions import reduce

_NO_REDUCTION = 0
# A GRU keeps this many vectors of its width for backward, and has three gates.
_GRU_KEPT, _GRU_GATES = 5, 3


@rule("aten::native_dropout")
def _dropout(call: Call) -> None:
    """Allocate the mask before the output, as native/cuda/Dropout.cu does."""
    call.outputs(1, 0)


@rule("aten::_softmax", "aten::_log_softmax")
def _softmax(call: Call) -> None:
    """native/cuda/SoftMax.cu"""
    call.outputs()
    call.contiguous(call["self"])


@rule("aten::_softmax_backward_data", "aten::_log_softmax_backward_data")
def _softmax_backward(call: Call) -> None:
    """Allocate as native/cuda/SoftMax.cu does. Plain softmax first multiplies the gradient by the output."""
    gradient = call["grad_output"]
    call.outputs()
    if call.op == "_softmax_backward_data":
        gradient = gradient * call["output"]
        call.like(gradient)
    call.contiguous(gradient, call["output"])


@rule("aten::native_layer_norm", "aten::_fused_rms_norm")
def _layer_norm(call: Call) -> None:
    """native/cuda/layer_norm_kernel.cu"""
    call.contiguous(call["input"])


@rule("aten::native_layer_norm_backward", "aten::_fused_rms_norm_backward")
def _layer_norm_backward(call: Call) -> None:
    """native/cuda/layer_norm_kernel.cu"""
    call.contiguous(call["input"])
    call.outputs()
    call.contiguous(call["grad_out"])


@rule("aten::native_group_norm")
def _group_norm(call: Call) -> None:
    """Allocate a scale and a shift for each image and channel, as native/cuda/group_norm_kernel.cu does."""
    call.outputs()
    if call["HxW"] > 1 and (call["weight"] is not None or call["bias"] is not None):
        call.briefly(*[call["N"] * call["C"] * accumulator_size(call["input"])] * 2)


@rule("aten::native_group_norm_backward")
def _group_norm_backward(call: Call) -> None:
    """native/cuda/group_norm_kernel.cu"""
    channels, groups = (call["N"] * call[name] * accumulator_size(call["input"]) for name in ("C", "group"))
    call.outputs()
    call.temporary(channels)
    call.temporary(channels)
    second, first = call.temporary(groups), call.temporary(groups)
    call.free(first, second, call.temporary(channels if call["weight"] is not None else 0))


@results("aten::native_batch_norm", writes_in_training=("running_mean", "running_var"))
def _batch_norm_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    """Return the output and float32 statistics, even in eval mode, unlike the CPU (native/cuda/Normalization.cu)."""
    source = arguments["input"]
    dtype = torch.promote_types(source.dtype, torch.float32)
    return torch.empty_like(source), *(source.new_empty(source.shape[1], dtype=dtype) for _ in range(2))


declare("aten::batch_norm_gather_stats*", writes_in_training=("running_mean", "running_var"))


@results("aten::batch_norm_stats", "aten::batch_norm_gather_stats*", never_computed=True)
def _sync_batch_norm_statistics(arguments: dict[str, Any], release: TorchVersion) -> Any:
    """Return the statistics of SyncBatchNorm, whose ops exist only for CUDA (native/cuda/Normalization.cu)."""
    return _batch_norm_results(arguments, release)[1:]


@results("aten::batch_norm_elemt", "aten::batch_norm_backward_elemt", never_computed=True)
def _sync_batch_norm_output(arguments: dict[str, Any], release: TorchVersion) -> Any:
    return torch.empty_like(arguments["input"])


@results("aten::batch_norm_backward_reduce", never_computed=True)
def _sync_batch_norm_sums(arguments: dict[str, Any], release: TorchVersion) -> Any:
    wanted = (("mean", "input_g"), ("mean", "input_g"), ("weight", "weight_g"), ("weight", "bias_g"))
    return tuple(torch.empty_like(arguments[like]) if arguments[flag] else None for like, flag in wanted)


@results("aten::log_sigmoid_forward")
def _log_sigmoid_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    """Return the output and an empty buffer, which only the CPU fills (native/cuda/Activation.cpp)."""
    return torch.empty_like(arguments["self"]), arguments["self"].new_empty(0)


@rule("aten::mse_loss", "aten::smooth_l1_loss")
def _elementwise_loss(call: Call) -> None:
    """Allocate as native/Loss.cpp does. Older versions make the scalar at the input's size, and keep that block."""
    if call["reduction"] != _NO_REDUCTION:
        each = torch.broadcast_tensors(call["self"], call["target"])[0].to(call.first_result().dtype)
        if call.release < torch_versions.LOSS_IS_MADE_SMALL:
            call.output_in(0, each.numel() * each.element_size())
        call.outputs()
        call.like(each)
        reduce(call, each, None, accumulator_size(each))


@rule("aten::nll_loss_forward", "aten::nll_loss_backward")
def _negative_log_likelihood(call: Call) -> None:
    """native/cuda/Loss.cu"""
    call.outputs()
    copied = ("self", "target") if call.op == "nll_loss_forward" else ("target", "self")
    call.contiguous(*(call[name] for name in copied))


@rule("aten::binary_cross_entropy")
def _binary_cross_entropy(call: Call) -> None:
    """Leave the scalar in the block of the per-element losses, which native/cuda/Loss.cu shrinks in place."""
    each = call["self"]
    if call["reduction"] != _NO_REDUCTION:
        call.output_in(0, each.numel() * each.element_size())
        call.temporary(each.element_size())
        reduce(call, each, None, accumulator_size(each))


@rule(
    "aten::avg_pool2d",
    "aten::avg_pool2d_backward",
    "aten::max_pool2d_with_indices",
    "aten::max_pool2d_with_indices_backward",
)
def _pooling(call: Call) -> None:
    """native/cuda/AveragePool2d.cu and DilatedMaxPool2d.cu"""
    source = call["self"]
    call.outputs()
    if source.dim() != 4 or not source.is_contiguous(memory_format=torch.channels_last):
        call.contiguous(source, call.arguments.get("grad_output"))


def _like(tensor: Any, widths: int = 1) -> Any:
    return tensor.new_empty(tensor.shape[0], tensor.shape[1] * widths)


def _bias_gradient(arguments: dict[str, Any], gates: Any) -> Any:
    return gates.new_empty(gates.shape[1]) if arguments["has_bias"] else None


@results("aten::_thnn_fused_lstm_cell")
def _lstm(arguments: dict[str, Any], release: TorchVersion) -> Any:
    """Return an LSTM cell's results (native/cuda/RNN.cu). The fused LSTM and GRU cells exist only for CUDA."""
    return _like(arguments["cx"]), _like(arguments["cx"]), _like(arguments["input_gates"])


@results("aten::_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(arguments: dict[str, Any], release: TorchVersion) -> Any:
    if arguments["grad_hy"] is None and arguments["grad_cy"] is None:
        return None, None, None
    gates = _like(arguments["workspace"])
    return gates, _like(arguments["cx"]), _bias_gradient(arguments, gates)


@results("aten::_thnn_fused_gru_cell")
def _gru(arguments: dict[str, Any], release: TorchVersion) -> Any:
    return _like(arguments["hx"]), _like(arguments["hx"], _GRU_KEPT)


@results("aten::_thnn_fused_gru_cell_backward")
def _gru_backward(arguments: dict[str, Any], release: TorchVersion) -> Any:
    gates = [_like(arguments["grad_hy"], _GRU_GATES) for _ in range(2)]
    return *gates, _like(arguments["grad_hy"]), *(_bias_gradient(arguments, each) for each in gates)


@rule("aten::_thnn_fused_lstm_cell", "aten::_thnn_fused_gru_cell")
def _recurrent_step(call: Call) -> None:
    """Allocate the last result first: it is the workspace that backward will need."""
    call.outputs(len(call.results) - 1)
