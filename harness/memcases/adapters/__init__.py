"""Adapters: the patches that memcases applies to third-party libraries, with one file for each library.

To support a library, add a file with a function for each module that needs a patch. Nothing else has to be edited:

    @when_imported("fastkernels.launching")
    def _skip_tuning(module: ModuleType, profiler: Profiler) -> None:
        if profiler.job.gpu == "virtual":
            vars(module)["tune"] = lambda kernel: kernel

The function is called once, just after the program has imported that module, and before the importer gets it. It may
read `profiler.job`, and call `profiler.assume` and `profiler.warn`. Once torch is imported, `profiler.gpus` is the
`VirtualDevices` of a run on virtual GPUs. Every kind of run calls the function, so it must check which kind this is.

This runs in every Python process, so an adapter is imported only when one of its modules is. Until then its file is
only searched for the decorator, which must therefore start a line, with the module's name written out.

An extension's ops run their own host code, and need no adapter. To model one all the same, as where data sets its
result's size, declare it as virtual_gpu/ops/ does torch's own, and then take it over:

    @rule("fastkernels::attend")
    def _attend(call: Call) -> None:
        call.like(call["query"])

    @when_imported("fastkernels.ops")
    def _model(module: ModuleType, profiler: Profiler) -> None:
        if isinstance(profiler.gpus, VirtualDevices):
            take_over("fastkernels", profiler.gpus)
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Callable

from memcases.patching.import_hooks import after_import

if TYPE_CHECKING:
    from memcases.profiler.profiler import Profiler

_Hook = Callable[[ModuleType, "Profiler"], None]
_DECORATOR = b'\n@when_imported("'

# The key is the adapter's module name and the library's.
_hooks: dict[tuple[str, str], list[_Hook]] = {}


def when_imported(name: str) -> Callable[[_Hook], _Hook]:
    """Return a decorator that has a function called with this module and the Profiler. Stack it for more modules."""

    def register(hook: _Hook) -> _Hook:
        _hooks.setdefault((hook.__module__, name), []).append(hook)
        return hook

    return register


def attach(profiler: Profiler) -> None:
    """Register every adapter's import hooks.

    Call it once in each profiled process: before torch is imported, and after the GPUs are set to watch for it.
    """
    for file in sorted(Path(__file__).parent.glob("[!_.]*.py")):
        names = [rest.partition(b'"')[0].decode() for rest in file.read_bytes().split(_DECORATOR)[1:]]
        if not names:
            raise ValueError(f'{file} adapts nothing. Start a line of it with @when_imported("its.module").')
        for name in dict.fromkeys(names):
            after_import(name, functools.partial(_adapt, f"{__name__}.{file.stem}", name, profiler))


def _adapt(adapter: str, name: str, profiler: Profiler, module: ModuleType) -> None:
    importlib.import_module(adapter)
    for hook in _hooks[adapter, name]:
        hook(module, profiler)
