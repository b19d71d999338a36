"""Plain names for the private parts of torch that the virtual GPU's kernels use. This module imports torch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch.nn.parallel._functions import Broadcast

from memcases.patching import patches

# Every op uses these, so they are plain aliases: a wrapper would cost an extra call.
NativeGenerator = torch._C.Generator
without_overrides = torch._C.DisableTorchFunction
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def find_op(overload: str) -> Any:
    """Return the operator overload with a name such as aten::add.Tensor."""
    qualified, _, variant = overload.partition(".")
    namespace, _, name = qualified.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant or "default")


def schema_of(op: Any) -> Any:
    return op._schema


def functional_form(op: Any) -> Any:
    """Return the overload that returns a new tensor where this one writes to its last argument, `out`, if any."""
    wanted = [(each.name, str(each.type)) for each in op._schema.arguments[:-1]], ["Tensor"]
    for name in op.overloadpacket.overloads():
        schema = (other := getattr(op.overloadpacket, name))._schema
        if (
            [(each.name, str(each.type)) for each in schema.arguments],
            [str(each.type) for each in schema.returns],
        ) == wanted:
            return other
    return None


def takes_numbers_as_tensors(name: str) -> bool:
    return bool(torch._C._should_allow_numbers_as_tensors(name))


def call_cpu_kernel(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call an op's CPU kernel, whatever device the tensors are on."""
    return op._op_dk(torch._C.DispatchKey.CPU, *arguments, **keywords)


def call_composite_kernel(op: Any, arguments: Sequence[Any]) -> Any:
    """Call the C++ kernel that makes an op out of other ops, although the device has a kernel of its own."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)


def call_cuda_kernel(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call the kernel on an op's CUDA dispatch key, without those that come before it, such as autograd's."""
    return op._op_dk(torch._C.DispatchKey.CUDA, *arguments, **keywords)


def python_meta_kernel(op: Any) -> Any:
    """Return an op's Python meta kernel, or None if it has none."""
    return op.py_kernels.get(torch._C.DispatchKey.Meta)


def attention_choice(query: Any, key: Any, value: Any) -> int:
    """Return the backend that scaled_dot_product_attention would pick, as a value of SDPBackend."""
    return int(torch._fused_sdp_choice(query, key, value))


def suggested_memory_format(tensor: Any) -> Any:
    return torch._prims_common.suggest_memory_format(tensor)


def flatten(tensors: Sequence[Any]) -> Any:
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: Any, like: Sequence[Any]) -> Any:
    return torch._utils._unflatten_dense_tensors(flat, like)


def replace_transfer(name: str, function: Callable[..., Any]) -> None:
    """Replace a function of torch/csrc/cuda/comm.cpp, such as `scatter`, or of nccl.cpp, such as `nccl_reduce`."""
    patches.replace(torch._C, f"_{name}", function)


def wrap_broadcast_backward(wrapper: patches.Wrapper) -> None:
    """Wrap Broadcast.backward, which adds up the gradients of nn.DataParallel's replicas."""
    patches.wrap(Broadcast, "backward", lambda add_up: staticmethod(wrapper(add_up)))
