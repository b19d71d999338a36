"""Finds what each storage on a GPU is for, by scanning the program's live modules and optimizers."""

from __future__ import annotations

import contextlib
import gc
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator

from memcases.patching import module_state
from memcases.protocol.recording import Owner
from memcases.protocol.roles import BUFFERS, GRADIENTS, OPTIMIZER_STATE, PARAMETERS


@dataclass
class TensorRoles:
    """The result of a scan: each module's name by its id, and each storage's owner by its address."""

    module_names: dict[int, str] = field(default_factory=dict)
    owners: dict[int, Owner] = field(default_factory=dict)


def survey(torch: Any) -> TensorRoles:
    """Return the owner and memory category of each parameter, buffer, gradient and optimizer state on a GPU."""
    roles = TensorRoles()

    def own(tensor: Any, role: str, name: str | None) -> None:
        for address, part in gpu_storages(torch, [tensor]).items():
            roles.owners.setdefault(address, Owner(role, name, list(part.shape), type_name(part.dtype)))

    modules, optimizers = instances(torch.nn.Module), instances(torch.optim.Optimizer)
    modules = [module for module in modules if module_state.is_initialized(module)]
    children = {id(child) for module in modules for child in module_state.own_children(module)}
    for root in (module for module in modules if id(module) not in children):
        for path, module in torch.nn.Module.named_modules(root):
            roles.module_names.setdefault(id(module), path)
            for name, parameter in module_state.own_parameters(module).items():
                own(parameter, PARAMETERS, f"{path}.{name}".lstrip("."))
                if parameter is not None and parameter.is_leaf:
                    own(parameter.grad, GRADIENTS, f"{path}.{name}.grad".lstrip("."))
            for name, buffer in module_state.own_buffers(module).items():
                own(buffer, BUFFERS, f"{path}.{name}".lstrip("."))
    for optimizer in optimizers:
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                own(parameter, PARAMETERS, None)
                own(parameter.grad, GRADIENTS, None)
        for state in vars(optimizer).get("state", {}).values():
            for name, value in state.items() if isinstance(state, dict) else ():
                own(value, OPTIMIZER_STATE, str(name))
    return roles


def gpu_storages(torch: Any, tensors: Iterable[Any]) -> dict[int, Any]:
    """Return the tensors that hold the GPU memory of `tensors`, by their storages' addresses."""
    found, strided, plain = {}, torch.strided, (torch.Tensor, torch.nn.Parameter)
    with module_state.without_overrides(torch):
        for each in tensors:
            for tensor in (each,) if type(each) in plain else module_state.inner_tensors(each):
                if tensor.is_cuda and tensor.layout == strided:
                    try:
                        found[storage_address(tensor)] = tensor
                    except RuntimeError:  # The wrappers of torch.func have no storage.
                        continue
    found.pop(0, None)
    return found


def storage_address(tensor: Any) -> int:
    """Return the address of a tensor's storage, or 0 for a tensor without elements."""
    pointer: int = tensor.data_ptr()
    offset = tensor.storage_offset()
    return pointer - offset * tensor.element_size() if pointer and offset else pointer


def instances(kind: type) -> list[Any]:
    # isinstance() would ask each object for __class__, which wakes lazy proxies.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def type_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, so that our own allocations don't erase the garbage that we came to see."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
