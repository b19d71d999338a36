"""Ops that need no workspace: those that make tensors and views, fill them, or check their values."""

from __future__ import annotations

from typing import Any

import torch

from memcases.patching import dispatcher
from memcases.virtual_gpu.device.kernel_plans import Call
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import declare, kernel

declare("aten::empty.memory_format", "aten::empty_strided.default", "aten::resize_.default", in_backend=True)
declare("aten::set_.default", "aten::set_.source_Tensor", "aten::is_set_to.default", in_backend=True)
declare("aten::set_.source_Storage", "aten::set_.source_Storage_storage_offset", in_backend=True)
declare("aten::as_strided.default", "aten::view.default", "aten::_reshape_alias.default", in_backend=True)
declare("aten::unfold.default", "aten::view_as_real.default", "aten::view_as_complex.default", in_backend=True)
declare("aten::record_stream.default", in_backend=True)

declare("aten::fill_", "aten::zero_", overwrites=True, pointwise=True)
declare("aten::normal_", "aten::uniform_", "aten::random_", "aten::bernoulli_", "aten::exponential_", overwrites=True)

declare("aten::_foreach_*", taken_whole=True, mixes_devices=True, ignores_numbers=True, loops_on_cpu=True)
declare("aten::_foreach_*out", "aten::_foreach_copy*", taken_whole=False)
declare("aten::_fused_*", "aten::_amp_*", mixes_devices=True)
declare("aten::_fused_adam*", "aten::_fused_sgd*", ignores_numbers=True)

declare("aten::_nested_*", never_planned=True)
declare("aten::_jagged_to_padded_*", "aten::_padded_dense_to_jagged_*", host_code=True)
declare("aten::_ctc_loss*", mixes_devices=True, host_code=True)


@kernel("aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss")
def _use_torchs_ctc_loss(gpu: VirtualGpu, scores: Any, targets: Any, *others: Any) -> bool:
    """Return False. By native/cudnn/LossCTC.cpp, cuDNN takes only targets of int32 that are joined end to end."""
    if targets.dtype == torch.int32 and targets.dim() == 1 and torch.backends.cudnn.enabled:
        said = (
            "ctc_loss runs torch's own kernel. A real GPU may run cuDNN's, whose workspace differs (first at {here})."
        )
        gpu.devices.assume("cudnn-ctc", said)
    return False


def _ldexp(call: Call) -> None:
    """Unless floats are scaled by integers, native/BinaryOps.cpp multiplies by a tensor of the powers of two."""
    tensor, exponents = call["self"], call["other"]
    if exponents.is_floating_point() or not tensor.is_floating_point() or call.first_result().dtype != tensor.dtype:
        call.like((tensor.new_empty(()) if tensor.is_floating_point() else 2.0) ** exponents)


# Where it isn't made of other ops alone, it launches a kernel that the dispatcher doesn't show.
if dispatcher.has_kernel("aten::ldexp.Tensor", "CompositeExplicitAutograd"):
    declare("aten::ldexp", "aten::ldexp_", rule=_ldexp, taken_whole=True)


@kernel("aten::_amp_foreach_non_finite_check_and_unscale_.default", "aten::_amp_update_scale_.default")
def _find_no_overflow(gpu: VirtualGpu, first: Any, *others: Any) -> Any:
    """Assume that no gradient overflows, so `found_inf` stays zero and the loss scale doesn't change."""
    gpu.placeholders.assume("no-overflow")
    if not isinstance(first, list):
        return first
    for gradient in first:
        gpu.values.forget(gradient)
    return None


@kernel("aten::_assert_async.default", "aten::_assert_async.msg")
def _assert_later(
    gpu: VirtualGpu, condition: Any, message: str = "Expected Tensor with single nonzero value, but got zero"
) -> None:
    if gpu.values.known(condition) and not gpu.values.read(condition).item():
        raise RuntimeError(message)
