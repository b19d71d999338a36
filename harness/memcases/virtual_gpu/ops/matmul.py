"""Memory rules for matrix products: copies of operands that cuBLAS can't address, and its workspaces.

From native/cuda/Blas.cpp, cuda/CUDABlas.cpp and cuda/CublasHandlePool.cpp.
"""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from memcases.allocator.torch_versions import TorchVersion
from memcases.patching import torch_versions
from memcases.sizes import KiB, MiB
from memcases.virtual_gpu.device.kernel_plans import Call
from memcases.virtual_gpu.dispatch.op_table import rule


class _Workspace(NamedTuple):
    """A library's workspace, either kept for each handle and stream or taken for the length of each call."""

    library: str
    kept: bool


_KEPT, _KEPT_LT = _Workspace("cuBLAS", True), _Workspace("cuBLASLt", True)
_PER_CALL, _PER_CALL_LT = _Workspace("cuBLAS", False), _Workspace("cuBLASLt", False)

# From each torch version on, the workspaces of a plain product and those of one that goes through cuBLASLt.
_WORKSPACES: dict[TorchVersion, tuple[tuple[_Workspace, ...], tuple[_Workspace, ...]]] = {
    (0, 0): ((_KEPT,), (_PER_CALL_LT, _KEPT)),
    torch_versions.LT_KEEPS_ITS_WORKSPACE: ((_KEPT,), (_KEPT, _KEPT_LT)),
    torch_versions.LT_SHARES_THE_WORKSPACE: ((_KEPT,), (_KEPT,)),
    torch_versions.WORKSPACES_LAST_ONE_CALL: ((_PER_CALL,), (_PER_CALL_LT,)),
}
# By major compute capability, the first torch version in which the cuBLAS workspace is 32 MiB.
_LARGE_WORKSPACE: dict[int, TorchVersion] = {
    9: torch_versions.LARGE_WORKSPACE_ON_HOPPER,
    10: torch_versions.LARGE_WORKSPACE_ON_BLACKWELL,
    12: torch_versions.LARGE_WORKSPACE_ON_BLACKWELL,
}

_LT_LONGEST_SIDE = 65535 * 32


@rule("aten::mm", "aten::addmm", "aten::addmm_", "aten::_addmm_activation")
def _matrices(call: Call) -> None:
    left, right = call["mat1"] if "mat1" in call.arguments else call["self"], call["mat2"]
    call.outputs()
    if left.numel() and right.numel():
        _copy_unaddressable(call, right, left)
        take_workspaces(call, lt=call.op in ("addmm", "_addmm_activation") and _goes_through_lt(call, left, right))


@rule("aten::bmm", "aten::baddbmm", "aten::baddbmm_")
def _batches(call: Call) -> None:
    left, right = (call["self"], call["mat2"]) if call.op == "bmm" else (call["batch1"], call["batch2"])
    call.outputs()
    if left.numel() and right.numel():
        _copy_unaddressable(call, right, left)
        take_workspaces(call)


@rule("aten::mv", "aten::addmv", "aten::addmv_", "aten::dot", "aten::vdot")
def _vectors(call: Call) -> None:
    call.outputs()
    if "mat" in call.arguments:
        _copy_unaddressable(call, call["mat"])
    take_workspaces(call)


@rule("aten::_scaled_mm", "aten::_scaled_mm_v2")
def _scaled(call: Call) -> None:
    """Take cuBLASLt's workspace, unless each row has a scale: cuda/RowwiseScaledMM.cu does without."""
    call.outputs()
    scale = call["scale_a"]
    scale = scale[0] if isinstance(scale, list) else scale
    if scale is None or scale.numel() == 1 or scale.shape != (call["self"].shape[0], 1):
        take_workspaces(call, lt=True)


def _copy_unaddressable(call: Call, *operands: Any) -> None:
    """Copy the operands that cuBLAS can't address. It needs stride 1 along one side, and rows that don't overlap."""
    for operand in operands:
        (rows, columns), (down, across) = operand.shape[-2:], operand.stride()[-2:]
        if not ((across == 1 and down >= columns) or (down == 1 and across >= rows)):
            call.contiguous(operand)


def _goes_through_lt(call: Call, left: Any, right: Any) -> bool:
    bias, release, (rows, inner), columns = call["self"], call.release, left.shape, right.shape[1]
    biases: dict[tuple[int, ...], TorchVersion] = {(columns,): (0, 0), (1, columns): torch_versions.LT_TAKES_ROW_BIAS}
    if left.element_size() == 2:
        biases.setdefault((rows, columns), torch_versions.LT_TAKES_MATRIX_BIAS)
    if os.environ.get("DISABLE_ADDMM_CUDA_LT") == "1" or not left.is_floating_point() or call["beta"] != 1:
        return False
    if tuple(bias.shape) not in biases or release < biases[tuple(bias.shape)] or not bias.is_contiguous():
        return False
    if inner == 1 or columns == 1 or (rows == 1 and release == torch_versions.LT_REFUSES_ONE_ROW):
        return False
    dense = all(each.stride() in ((1, each.shape[0]), (each.shape[1], 1)) for each in (left, right))
    ordinary = max(rows, inner, columns) < _LT_LONGEST_SIDE and (dense or left.element_size() > 2)
    return ordinary or release >= torch_versions.LT_TAKES_ANY_SHAPE


def take_workspaces(call: Call, lt: bool = False) -> None:
    for use in _WORKSPACES[max(release for release in _WORKSPACES if release <= call.release)][lt]:
        size = _cublas_size(call) if use.library == "cuBLAS" else _lt_size()
        call.workspace(use.library, size, kept=use.kept)


def _cublas_size(call: Call) -> int:
    if pairs := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size) * int(count) for size, count in pairs) * KiB
    since = _LARGE_WORKSPACE.get(call.card.capability[0])
    return 32 * MiB if since and call.release >= since else (2 * 4096 + 8 * 16) * KiB


def _lt_size() -> int:
    setting = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return int(setting) * KiB if setting.isdecimal() else MiB
