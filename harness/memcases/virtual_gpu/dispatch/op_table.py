"""The op table: what the virtual GPU knows of each op. The modules in ops/ and the adapters fill it.

A key is `namespace::op` for all of an op's overloads, `namespace::op.overload` for one (`.default` if it has no name),
or a family such as `aten::_foreach_*`. `entry` gathers what is declared of an overload, and the narrower key wins.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence, TypeVar

if TYPE_CHECKING:
    from memcases.allocator.torch_versions import TorchVersion
    from memcases.virtual_gpu.device.kernel_plans import Call
    from memcases.virtual_gpu.dispatch.kernels import VirtualGpu

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Declaration(NamedTuple):
    """All that we know of an op, beyond its schema and its meta kernel."""

    # What the CUDA kernel allocates besides its results, and in which order.
    rule: Callable[[Call], None] | None = None
    # What the rule reads besides the arguments, which a program may change between two calls with the same arguments.
    switches: Callable[[], object] | None = None
    # From named arguments to meta results, where the meta kernel is missing or shapes them as the CPU does.
    results: Callable[[dict[str, Any], TorchVersion], Any] | None = None
    # A meta kernel to register in the versions that have none.
    meta: Callable[..., Any] | None = None
    # Runs in place of any plan, for an op that needs more than shapes. It takes the VirtualGpu, then the arguments.
    kernel: Callable[..., Any] | None = None
    # Writes placeholder values when the inputs are unknown. It takes the op's name, its arguments and its result.
    # It may return True, to say that it has nothing to make up for any call with these shapes and dtypes.
    stand_in: Callable[[VirtualGpu, str, Sequence[Any], Any], bool | None] | None = None
    # For an op that is shaped by data: its result when the data is unknown. It takes the named arguments, and a
    # function that carries the call out, given meta tensors for its results.
    bound: Callable[[VirtualGpu, dict[str, Any], Callable[..., Any]], Any] | None = None

    # native/backend.cpp has the kernel.
    in_backend: bool = False
    # torch's own host code runs it where it can, although it could be planned.
    host_code: bool = False
    # No plan can describe its results, so only host code can run it.
    never_planned: bool = False
    # A GPU runs a kernel of its own, although a CPU build shows only one that is made of other ops.
    taken_whole: bool = False
    # `kernel` is for the versions in which the op isn't made of other ops.
    unless_composite: bool = False
    # It takes host tensors beside those on a GPU, or lists that span GPUs.
    mixes_devices: bool = False
    # Its result is its first argument, and its meta kernel isn't to be asked.
    returns_self: bool = False
    # Its CPU kernel only loops over ordinary ops, and so can serve as a meta kernel.
    loops_on_cpu: bool = False
    # Its results have a shape only once they have values. None leaves that to torch's tag.
    shaped_by_data: bool | None = None
    # The arguments that it updates in training, although its schema doesn't say so.
    writes_in_training: tuple[str, ...] = ()
    # It doesn't look at what it overwrites.
    overwrites: bool = False
    # Each element of the result depends only on the same element of each input, although torch has no tag to say so.
    pointwise: bool = False
    # The numbers that it is given don't change what it allocates, as with any pointwise op.
    ignores_numbers: bool = False
    # The host can work it out for a large tensor of one value, without holding that tensor.
    reduces_one_value: bool = False
    # The CPU's kernel, if there is one, returns other things, so its values are always unknown.
    never_computed: bool = False
    # Only `stand_in` guesses its result, which is never worked out from guesses of its inputs.
    compares: bool = False


_declared: dict[str, dict[str, Any]] = {}
# What comes before and after the star of each family, the shortest first.
_families: list[tuple[str, str]] = []


def declare(*keys: str, **facts: Any) -> None:
    """Add to what is known of these ops. `facts` are fields of Declaration."""
    if unknown := facts.keys() - Declaration._fields:
        raise ValueError(f"an op has no {min(unknown)}. Declaration, in {__name__}, lists what may be declared.")
    for key in keys:
        if "::" not in key:
            raise ValueError(f"{key} has no namespace. Write it as namespace::{key}.")
        if repeated := facts.keys() & _declared.get(key, {}).keys():
            raise ValueError(f"the {min(repeated)} of {key} is declared twice. Keep one of them.")
        if "*" in key and key not in _declared:
            start, _, end = key.partition("*")
            _families.append((start, end))
            _families.sort(key=lambda family: len("".join(family)))
        _declared.setdefault(key, {}).update(facts)
    entry.cache_clear()


# Registration looks up thousands of ops once each, and planning looks up a few dozen many times.
@functools.lru_cache(maxsize=256)
def entry(overload: str) -> Declaration:
    """Return all that is declared of an overload, named as the dispatcher does: `aten::mm`, or `aten::mm.out`."""
    op, _, variant = overload.partition(".")
    families = [f"{start}*{end}" for start, end in _families if overload.startswith(start) and overload.endswith(end)]
    facts: dict[str, Any] = {}
    for key in (*families, op, f"{op}.{variant or 'default'}"):
        facts.update(_declared.get(key, ()))
    return Declaration(**facts) if facts else UNDECLARED


def _declaring(field: str) -> Callable[..., Callable[[_Function], _Function]]:
    def for_ops(*keys: str, **facts: Any) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            declare(*keys, **{field: function}, **facts)
            return function

        return register

    return for_ops


UNDECLARED = Declaration()

# Decorators that declare a function as the field of their name, as in `@rule("aten::mm")`.
rule = _declaring("rule")
results = _declaring("results")
meta = _declaring("meta")
kernel = _declaring("kernel")
stand_in = _declaring("stand_in")
bound = _declaring("bound")
