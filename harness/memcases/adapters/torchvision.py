"""torchvision: memory rules for nms, roi_align and roi_pool, the ops of its detection models.

From torchvision/csrc/ops/cuda/. Its other ops run their own host code. These three have rules so that
detection also runs on a CPU build, and nms because its count of boxes needs a bound.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from memcases.adapters import when_imported
from memcases.profiler.profiler import Profiler
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.kernel_plans import Call, divide_up
from memcases.virtual_gpu.dispatch.op_table import kernel, results, rule

if TYPE_CHECKING:
    from memcases.allocator.torch_versions import TorchVersion
    from memcases.virtual_gpu.dispatch.kernels import VirtualGpu

_BITS = 64


@when_imported("torchvision.extension")
def _model(module: ModuleType, profiler: Profiler) -> None:
    if isinstance(profiler.gpus, VirtualDevices):
        from memcases.virtual_gpu.kernel_registry import take_over

        take_over("torchvision", profiler.gpus)


@kernel("torchvision::nms")
def _suppress(gpu: VirtualGpu, boxes: Any, scores: Any, threshold: float) -> Any:
    """Allocate as nms_kernel.cu does: the sorted boxes, and a bit for each pair. Unknown boxes are all kept."""
    import torch

    values, count = gpu.values, len(boxes)
    if boxes.shape != (count, 4) or scores.shape != (count,):
        raise RuntimeError(f"nms takes N x 4 boxes and N scores, got {list(boxes.shape)} and {list(scores.shape)}")
    unknown, kept = [tensor for tensor in (boxes, scores) if not values.known(tensor)], None
    if not unknown:
        kept = torch.ops.torchvision.nms(values.read(boxes).double(), values.read(scores).double(), threshold)
    elif gpu.placeholders.refuses:
        gpu.placeholders.stop_for_data("nms", unknown[0])
    length = gpu.placeholders.upper_bound("nms", count) if kept is None else len(kept)

    order = scores.detach().sort(dim=0, descending=True, stable=True)[1]
    held = [boxes.detach().index_select(0, order), order.new_empty(count * divide_up(count, _BITS))]
    gpu.devices.wait_for_stream(boxes.get_device())
    held.append(order.new_empty(length))
    result = order.new_empty(length)
    if kept is None:
        values.forget(result)
    else:
        values.write(result, kept)
    return result


@results("torchvision::roi_align")
def _aligned(named: dict[str, Any], release: TorchVersion) -> Any:
    features, regions = named["input"], named["rois"]
    return features.new_empty(len(regions), features.shape[1], named["pooled_height"], named["pooled_width"])


@results("torchvision::roi_pool")
def _pooled(named: dict[str, Any], release: TorchVersion) -> Any:
    """Return the pooled features and the index of each maximum."""
    pooled = _aligned(named, release)
    return pooled, pooled.int()


@results("torchvision::_roi_align_backward", "torchvision::_roi_pool_backward")
def _gradient(named: dict[str, Any], release: TorchVersion) -> Any:
    return named["grad"].new_empty(named["batch_size"], named["channels"], named["height"], named["width"])


@rule("torchvision::roi_align", "torchvision::roi_pool")
@rule("torchvision::_roi_align_backward", "torchvision::_roi_pool_backward")
def _pool(call: Call) -> None:
    """Allocate as roi_align_kernel.cu and roi_pool_kernel.cu do. Backward reads its gradient without a copy."""
    call.outputs()
    if call["rois"].numel():
        call.contiguous(call.arguments.get("input"), call["rois"])
