"""Accessors for the private state of modules, tensors, data loaders and torch.save.

The state is read directly, since a subclass may override the public methods.
"""

from __future__ import annotations

import sys
from typing import Any, ContextManager, Iterable, Mapping

from memcases.patching import patches

_INNER_TENSOR_ATTRIBUTES = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}


def is_initialized(module: Any) -> bool:
    """Return whether nn.Module.__init__ has created the module's dicts of submodules and buffers."""
    return "_modules" in vars(module) and "_buffers" in vars(module)


def own_parameters(module: Any) -> Mapping[str, Any]:
    parameters: Mapping[str, Any] = module._parameters
    return parameters


def own_buffers(module: Any) -> Mapping[str, Any]:
    buffers: Mapping[str, Any] = module._buffers
    return buffers


def own_weights(module: Any) -> list[Any]:
    """Return the parameters and buffers that a module saves. Some quantized layers keep their weights as buffers."""
    buffers = [each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [each for each in (*module._parameters.values(), *buffers) if each is not None]


def own_children(module: Any) -> Iterable[Any]:
    children: Iterable[Any] = module._modules.values()
    return children


def local_shard(tensor: Any) -> Any:
    """Return the plain tensor that holds this rank's shard of a torch.distributed tensor. None for anything else."""
    kind = type(tensor)
    if not kind.__module__.startswith("torch.distributed."):
        return None
    if kind.__name__ == "FlatParameter":
        return tensor
    inner = (
        getattr(tensor, _INNER_TENSOR_ATTRIBUTES[kind.__name__], None)
        if kind.__name__ in _INNER_TENSOR_ATTRIBUTES
        else None
    )
    return local_shard(inner) if type(inner).__name__ in _INNER_TENSOR_ATTRIBUTES else inner


def inner_tensors(tensor: Any, outer: tuple[int, ...] = ()) -> list[Any]:
    """Return the tensors that hold a tensor's memory: itself, or else all that it wraps, at any depth.

    A wrapper subclass, such as a quantized or a distributed tensor, has no storage. It names its parts by the protocol
    that torch.compile uses, or else they are the tensors among its attributes. Anything but a tensor has none.
    """
    torch = sys.modules["torch"]
    if not issubclass(type(tensor), torch.Tensor) or id(tensor) in outer:
        return []
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        slots = (name for kind in type(tensor).__mro__ for name in vars(kind).get("__slots__", ()))
        parts = [*vars(tensor).values(), *(getattr(tensor, name, None) for name in slots)]
    return [each for part in parts for each in inner_tensors(part, (*outer, id(tensor)))] or [tensor]


def wrap_conversion(torch: Any, wrapper: patches.Wrapper, *, part: str) -> None:
    """Wrap the method behind `to`, `cuda` and `half`. It takes a module and a function that converts one tensor."""
    patches.wrap(torch.nn.Module, "_apply", wrapper, part=part)


def wrap_next_batch(dataloader: Any, wrapper: patches.Wrapper) -> None:
    """Wrap `__next__` of every DataLoader's iterator. `dataloader` is the module torch.utils.data.dataloader."""
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", wrapper)


def loader_iterator_class(torch: Any) -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def batches_yielded(iterator: Any) -> int:
    """Return how many batches the iterator has yielded in this epoch. Persistent workers reuse one for all epochs."""
    return int(iterator._num_yielded)


def is_in_backward(torch: Any) -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1)


def is_compiling(torch: Any) -> bool:
    """Return whether torch.compile is tracing. It must find nothing of ours to break its graphs on."""
    return hasattr(torch, "compiler") and hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


def without_overrides(torch: Any) -> ContextManager[None]:
    """Return a context in which none of the workload's `__torch_function__` overrides is called."""
    guard: ContextManager[None] = torch._C.DisableTorchFunction()
    return guard


def saving_skips_data(torch: Any) -> bool:
    """Return whether this thread is under `torch.serialization.skip_data`, where torch seeks in the file itself."""
    return bool(getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", False))


def saves_as_zip(arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> bool:
    """Return whether torch.save writes its zip format, given its arguments after the object and the file."""
    return bool(keywords.get("_use_new_zipfile_serialization", arguments[2] if arguments[2:] else True))


def viewed_tensor(tensor: Any) -> Any:
    """Return the tensor of which this one is a view, or else this one."""
    return tensor if tensor._base is None else tensor._base
