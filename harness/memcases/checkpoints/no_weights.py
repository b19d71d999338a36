"""The `--no-weights` option: large weights on the host are never written, so they take no RAM.

Linux gives a page memory only when it is first written. So the storage of each large parameter is remembered as it is
registered, and the in-place ops that would initialize or load it do nothing. A copy of a weight that is offloaded from
a virtual GPU is left unwritten too. adapters/transformers.py prevents the download.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import weakref
from typing import Any, Callable

from memcases.patching import module_state, patches
from memcases.patching.import_hooks import after_import

_FEWEST_ELEMENTS = 1 << 16
# The in-place ops that torch.nn.init and load_state_dict write with.
_WRITERS = ("uniform_", "normal_", "fill_", "zero_", "copy_", "erfinv_", "mul_", "add_", "clamp_")


class _Storages:
    """A weak set of tensors' storages. An address wouldn't do, since a freed weight's goes to the next tensor."""

    def __init__(self) -> None:
        self._references: dict[int, Any] = {}
        self._alive = 0
        self._lock = threading.RLock()

    def add(self, tensor: Any) -> None:
        with self._lock:
            reference = self._reference(tensor)
            self._references[reference.cdata] = reference
            if len(self._references) > 2 * self._alive:
                self._references = {key: each for key, each in self._references.items() if not each.expired()}
                self._alive = len(self._references)

    def clear(self) -> None:
        self._references = {}

    def __contains__(self, tensor: Any) -> bool:
        return bool(self._references) and self._reference(tensor).cdata in self._references

    @staticmethod
    def _reference(tensor: Any) -> Any:
        from torch.multiprocessing.reductions import StorageWeakRef

        return StorageWeakRef(tensor.untyped_storage())


# Storages of weights, on any device, and the modules that have had a weight, by id.
_weights = _Storages()
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def leave_out_weights(assume: Callable[[str, str], None]) -> None:
    assume("no-weights", "Weights were left out (--no-weights), so host figures lack them and values mean nothing.")
    # A reference that outlives torch's module prints a traceback as it dies.
    atexit.register(_weights.clear)
    after_import("torch", _leave_parameters_unwritten)


def is_unwritten(tensor: Any) -> bool:
    """Return whether `tensor` is in the storage of a weight that was left unwritten."""
    return tensor.device.type == "cpu" and _is_large(tensor) and tensor in _weights


def leave_unwritten(tensor: Any) -> None:
    """Take a tensor for a weight, so that it isn't written to if it is large and on the host."""
    for each in module_state.inner_tensors(tensor):
        if _is_large(each):
            _weights.add(each)


def is_weight(tensor: Any) -> bool:
    """Return whether a large tensor on a GPU is in the storage of a module's weight. False without `--no-weights`."""
    if not _modules or not _is_large(tensor):
        return False
    if tensor not in _weights:
        # Offloading sets `data`, or writes to a module's dicts, where no hook sees it.
        for reference in _modules.valuerefs():
            for weight in module_state.own_weights(module) if (module := reference()) is not None else ():
                if weight.is_cuda:
                    leave_unwritten(weight)
    return tensor in _weights


def _is_large(tensor: Any) -> bool:
    return bool(tensor.layout == sys.modules["torch"].strided and tensor.numel() >= _FEWEST_ELEMENTS)


def _leave_parameters_unwritten(torch: Any) -> None:
    def remember(parameter: Any) -> None:
        if type(parameter) is torch.nn.Parameter and parameter.device.type == "cpu":
            leave_unwritten(parameter)

    def on_buffer(module: Any, name: str, buffer: Any) -> None:
        _modules[id(module)] = module

    def on_parameter(module: Any, name: str, parameter: Any) -> None:
        _modules[id(module)] = module
        remember(parameter)

    def wrap_write(write: Any) -> Any:
        @functools.wraps(write)
        def write_unless_left_out(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            return tensor if is_unwritten(tensor) else write(tensor, *arguments, **keywords)

        return write_unless_left_out

    def wrap_pin(pin: Any) -> Any:
        @functools.wraps(pin)
        def pin_without_writing(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            if not is_unwritten(tensor) or tensor.is_pinned() or (tensor.requires_grad and torch.is_grad_enabled()):
                return pin(tensor, *arguments, **keywords)
            pinned = torch.empty_like(tensor, pin_memory=True)
            leave_unwritten(pinned)
            return pinned

        return pin_without_writing

    def wrap_apply(apply: Any) -> Any:
        def convert_without_writing(module: Any, convert: Any, *arguments: Any, **keywords: Any) -> Any:
            def convert_one(tensor: Any) -> Any:
                if not is_unwritten(tensor):
                    return convert(tensor)
                sample = convert(tensor.new_empty([0] * tensor.dim()))
                if sample.device == tensor.device and sample.dtype != tensor.dtype:
                    return torch.empty_like(tensor, dtype=sample.dtype)
                return convert(tensor)

            already = getattr(convert, "spares_unwritten", False)
            convert_one.spares_unwritten = True  # type: ignore[attr-defined]  # (torch hands it to each child)
            # A module that was copied or unpickled has registered nothing.
            _modules[id(module)] = module
            result = apply(module, convert if already else convert_one, *arguments, **keywords)
            for parameter in module_state.own_parameters(module).values():
                remember(parameter)
            return result

        return convert_without_writing

    for name in _WRITERS:
        patches.wrap(torch.Tensor, name, wrap_write)
    patches.wrap(torch.Tensor, "pin_memory", wrap_pin)
    module_state.wrap_conversion(torch, wrap_apply, part="weightless")
    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    torch.nn.modules.module.register_module_buffer_registration_hook(on_buffer)
