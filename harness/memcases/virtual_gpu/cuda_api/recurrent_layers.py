"""Send nn.LSTM, nn.GRU and nn.RNN to cuDNN's op wherever a real GPU would, in any build of torch.

torch's own way there asks the real cuDNN about the weights, and a CPU build has none. So this does what native/RNN.cpp,
`_cudnn_impl` in native/cudnn/RNN.cpp and cudnn/AutocastRNN.cpp do. ops/recurrent.py has the op's rules.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.backends.cudnn.rnn
from torch._subclasses import FakeTensor

from memcases.patching import dispatcher, internals, patches, torch_versions
from memcases.sizes import MiB
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.ops.recurrent import flat_copy, flat_size, places
from memcases.virtual_gpu.ops.recurrent_spaces import MODES

_DTYPES = (torch.float16, torch.float32, torch.float64)
_FIRST_CUDNN_WITH_BFLOAT16 = 91300
# The random generators' state for dropout. torch's source gives its size as a little over this.
_DROPOUT_STATE = 2 * MiB


def route_recurrent_layers(devices: VirtualDevices) -> None:
    patches.replace(torch.backends.cudnn, "is_acceptable", lambda tensor: _is_for_cudnn(tensor, _DTYPES))
    patches.replace(torch.backends.cudnn.rnn, "get_cudnn_mode", MODES.index)
    patches.replace(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    with dispatcher.replacing("aten") as replace:
        for mode, name in enumerate(MODES):
            for overload in (f"aten::{name.lower()}.input", f"aten::{name.lower()}.data"):
                # These ops are made of others, so they must run above autograd as well as in inference mode.
                for key in ("AutogradCUDA", "CUDA"):
                    replace(overload, functools.partial(_run_layers, devices, overload, mode), key)


def _is_for_cudnn(tensor: Any, dtypes: tuple[Any, ...]) -> bool:
    return bool(torch.backends.cudnn.enabled and tensor.is_cuda and tensor.dtype in dtypes)


def _input_dtypes(devices: VirtualDevices) -> tuple[Any, ...]:
    takes_bfloat16 = (
        devices.release >= torch_versions.CUDNN_RECURS_IN_BFLOAT16
        and devices.gpus.card.capability >= (8, 0)
        and (torch.backends.cudnn.version() or _FIRST_CUDNN_WITH_BFLOAT16) >= _FIRST_CUDNN_WITH_BFLOAT16
    )
    return (*_DTYPES, torch.bfloat16) if takes_bfloat16 else _DTYPES


def _run_layers(devices: VirtualDevices, overload: str, mode: int, source: Any, *arguments: Any) -> Any:
    if not _is_for_cudnn(source, _input_dtypes(devices)) or not source.numel() or isinstance(source, FakeTensor):
        return internals.call_composite_kernel(internals.find_op(overload), (source, *arguments))
    if overload.endswith(".data"):
        batch_sizes, arguments = arguments[0].tolist(), (*arguments[1:], False)
    else:
        batch_sizes = []
    states, weights, has_biases, layers, dropout, is_training, bidirectional, batch_first = arguments
    hidden, cell = states if isinstance(states, list) else (states, None)
    width = (hidden if cell is None else cell).shape[2]
    projection = 0 if hidden.shape[2] == width else hidden.shape[2]
    per_layer = 2 + 2 * has_biases + bool(projection)
    with internals.without_overrides():
        flat = _flat_buffer(weights, per_layer)
        random_state = _dropout_state(source.device) if is_training and dropout else None
        if torch.is_autocast_enabled():
            # Whatever dtype autocast is given, cuDNN's layers get float16.
            if weights[0].dtype not in (torch.float16, torch.float64):
                flat, weights = flat_copy(weights, per_layer, torch.float16)
            cell, hidden, source = (_as_half(tensor) for tensor in (cell, hidden, source))
        with torch.autocast("cuda", enabled=False):
            made = torch._cudnn_rnn(
                *(source, weights, per_layer, flat, hidden, cell, mode, width, projection, layers),
                *(batch_first, dropout, is_training, bidirectional, batch_sizes, random_state),
            )
    return made[: 2 if cell is None else 3]


def _as_half(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dtype == torch.float64 else tensor.half()


def _flat_buffer(weights: list[Any], per_layer: int) -> Any:
    """Return the buffer in which the weights lie as cuDNN wants them, or None if each call must copy them to one."""
    storage, size = weights[0].untyped_storage(), flat_size(weights, per_layer)
    found = [(weight.untyped_storage()._cdata, weight.storage_offset()) for weight in weights]
    if found != [(storage._cdata, start) for start in places(weights)]:
        return None
    return (
        weights[0].new_empty(0).set_(storage)[:size] if storage.nbytes() >= size * weights[0].element_size() else None
    )


@functools.lru_cache(None)
def _dropout_state(device: Any) -> Any:
    """Return the state that all of a GPU's layers share, and that is never freed."""
    with torch.inference_mode(False):
        return torch.empty(_DROPOUT_STATE, dtype=torch.uint8, device=device)
