"""Find which tensors a Triton kernel writes, by reading its source.

The kernel never runs, so what it writes must become unknown. What it only reads must stay known: Liger counts its
labels after a launch. Where the source is unclear, the tensor counts as written.
"""

from __future__ import annotations

import ast
import bisect
import builtins
import re
import weakref
from typing import Any, Iterable, Iterator, Mapping

import torch

from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.values.known_values import KnownValues

# Among a kernel's written parameters, this says that it also writes to addresses that it was given as numbers.
_BY_ADDRESS = "*"
_WRITES = re.compile(r"store|atomic|scatter")
# Inline assembly and asynchronous copies may write through any argument.
_OPAQUE = re.compile(r"asm|async|extern")
_READS = ("load", "gather")

_written: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def forget_writes(devices: VirtualDevices, kernel: Any, arguments: Mapping[str, Any]) -> None:
    """Forget the values that `kernel`, a JITFunction, writes when it is launched with these arguments."""
    written, values = written_parameters(kernel), KnownValues(devices)
    if _BY_ADDRESS in written:
        _forget_addressed(devices, values, _leaves(arguments.values()))
    for each in _leaves(arguments.get(name) for name in written):
        if isinstance(each, torch.Tensor):
            values.forget(each)


def written_parameters(kernel: Any) -> frozenset[str]:
    # The cache is keyed by the Python function, since hashing a JITFunction is slow in some versions.
    if kernel.fn not in _written:
        # A recursive call finds this entry, and so counts as writing every parameter.
        _written[kernel.fn] = frozenset(kernel.arg_names)
        _written[kernel.fn] = _Source(kernel).written()
    return _written[kernel.fn]


class _Source:
    """A kernel's source, through which pointers are traced from its parameters to its stores."""

    def __init__(self, kernel: Any) -> None:
        self._globals = kernel.fn.__globals__
        self._nodes = [node for line in ast.parse(kernel.src).body[0].body for node in ast.walk(line)]
        # The parameters that each variable may point into.
        self._origins = {name: {name} for name in kernel.arg_names}

    def written(self) -> frozenset[str]:
        while self._follow_assignments():
            pass
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        return frozenset(name for call in calls for target in self._targets(call) for name in self._origins_of(target))

    def _follow_assignments(self) -> bool:
        """Carry origins through each assignment once, and return whether any changed."""
        learned = False
        for node in self._nodes:
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            value = getattr(node, "value", None) or getattr(node, "iter", None)
            if targets[0] is None or value is None:
                continue
            origins = self._origins_of(value)
            for name in (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)):
                known = self._origins.setdefault(name, set())
                learned |= not origins <= known
                known |= origins
        return learned

    def _origins_of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self._origins.get(node.id, ()))
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
            return set()
        if isinstance(node, ast.Call) and _last_name(node.func) in _READS:
            return set()
        if isinstance(node, ast.Call) and _last_name(node.func) == "pointer_type":
            return {_BY_ADDRESS}
        return {name for child in ast.iter_child_nodes(node) for name in self._origins_of(child)}

    def _targets(self, call: ast.Call) -> list[ast.expr]:
        """Return the expressions that a call may write through."""
        called, name = self._find(call.func), _last_name(call.func)
        everything = [*call.args, *(keyword.value for keyword in call.keywords)]
        if called is None and isinstance(call.func, ast.Attribute):
            # A method of a pointer or of a descriptor.
            return [call.func.value] if _WRITES.search(name) else []
        if (getattr(called, "__module__", None) or "").partition(".")[0] in ("triton", "builtins"):
            name = getattr(called, "__name__", name)
            return everything if _OPAQUE.search(name) else (call.args[:1] or everything) if _WRITES.search(name) else []
        if not hasattr(called, "arg_names") or any(isinstance(each, ast.Starred) for each in call.args):
            return everything
        written = written_parameters(called)
        if _BY_ADDRESS in written:
            self._origins[_BY_ADDRESS] = {_BY_ADDRESS}
        given = [*zip(called.arg_names, call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        return [value for name, value in [*given, (_BY_ADDRESS, ast.Name(_BY_ADDRESS))] if name in written]

    def _find(self, node: ast.expr) -> Any:
        """Return the global that an expression names, or None."""
        if isinstance(node, ast.Attribute):
            owner = self._find(node.value)
            return None if owner is None else getattr(owner, node.attr, None)
        if isinstance(node, ast.Name) and node.id not in self._origins:
            return self._globals.get(node.id, getattr(builtins, node.id, None))
        return None


def _last_name(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    """Yield the arguments, flattened. A reinterpreted tensor or a descriptor yields its `base` tensor."""
    for each in arguments:
        if isinstance(each, (tuple, list)):
            yield from _leaves(each)
        else:
            yield each if isinstance(each, torch.Tensor) else getattr(each, "base", each)


def _forget_addressed(devices: VirtualDevices, values: KnownValues, arguments: Iterable[Any]) -> None:
    """Forget the blocks that any number among the arguments, or in a table of addresses, points into."""
    numbers = []
    for each in arguments:
        if isinstance(each, int):
            numbers.append(each)
        elif isinstance(each, torch.Tensor) and each.element_size() == 8 and values.known(each):
            numbers += values.read(each).flatten().view(torch.int64).tolist()
    devices.process_pending_frees()
    starts = sorted(devices.contents)
    for number in numbers:
        if place := bisect.bisect_right(starts, number):
            start = starts[place - 1]
            if number < start + devices.block(start).requested:
                devices.contents.pop(start, None)
