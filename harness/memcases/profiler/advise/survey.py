"""The survey: where the program creates and calls its models, optimizers and data loaders, and how much work it does.

Surveyor wraps nn.Module, Tensor.backward, Optimizer and DataLoader, and records the user's lines in `found`. `advise`
reads that to decide which fixes apply and where to edit. Nothing here may keep a tensor alive, since the same run gives
the measurements.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import linecache
import sys
import threading
import weakref
from collections import UserDict
from types import FrameType
from typing import Any, Callable, Iterator, Mapping

from memcases.patching import module_state, patches
from memcases.patching.import_hooks import is_ours
from memcases.profiler import call_sites
from memcases.profiler.advise import effort, models
from memcases.protocol.trials import Forward, Loader, Model, OptimizerInfo, Place, ProgramSurvey

# The limit for each kind of record. A program that has more is still run and counted, but the rest get no fixes.
_MOST_NOTED = 256
_DEEPEST_ARGUMENT = 3

# This process's survey. Adapters add what they know of their libraries, and are told of each model.
found = ProgramSurvey()
on_model: list[Callable[[Any, Model], None]] = []
# Each is given the tensor from which a backward pass is about to start.
on_backward: list[Callable[[Any], None]] = []
window = effort.Window()


def users_stack() -> list[Place]:
    return [Place(frame.f_code.co_filename, frame.f_lineno) for frame in _users_frames()]


def with_source_texts() -> ProgramSurvey:
    """Return the survey, with the source of every file that it refers to."""
    stacks = [*(each.stack for each in found.forwards), *found.backwards, found.weighings, found.lightning]
    stacks += [*(each.made + each.loaded for each in found.models), *(each.made for each in found.loaders)]
    stacks += [found.pipeline.model.made] if found.pipeline else []
    stacks += [each.made + each.stepped for each in found.optimizers]
    files = {place.file for stack in stacks for place in stack} | code_files
    found.texts = {file: "".join(linecache.getlines(file)) for file in sorted(files)}
    return found


# The user's files that define parts of models, or that a pass calls into.
code_files: set[str] = set()


class Surveyor:
    """Patches torch to fill in `found`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._thread = threading.local()
        self._backward_passes = 0
        # Keyed by id, since a module needn't be hashable. The weak reference shows whether the id has been reused.
        self._made: dict[int, tuple[weakref.ref[Any], list[Place]]] = {}
        self._models: dict[int, tuple[weakref.ref[Any], int | None]] = {}
        self._forwards: dict[tuple[object, ...], Forward] = {}
        # By the model and the grad mode, where it was last called.
        self._latest: dict[tuple[int | None, bool], Forward] = {}
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self) -> None:
        torch = self._torch
        noting = functools.partial(patches.preceded_by, self._note_creation)
        patches.wrap(torch.nn.Module, "__init__", noting)
        # A model that is copied, or loaded whole, is made by this alone.
        patches.wrap(torch.nn.Module, "__setstate__", noting)
        patches.wrap(torch.nn.Module, "__call__", self._following_calls)
        patches.wrap(torch.Tensor, "backward", self._following_backward)
        patches.wrap(torch.optim.Optimizer, "add_param_group", noting)
        patches.wrap(torch.utils.data.DataLoader, "__init__", self._following_loaders, part="survey")
        optimizers = importlib.import_module("torch.optim.optimizer")
        optimizers.register_optimizer_step_pre_hook(patches.never_inlined(self._note_step))

    def _note_creation(self, thing: Any, *arguments: Any) -> None:
        if self._made_at(thing) is None:
            self._made[id(thing)] = weakref.ref(thing), users_stack()

    def _made_at(self, thing: Any) -> list[Place] | None:
        reference, stack = self._made.get(id(thing), (None, None))
        return stack if reference is not None and reference() is thing else None

    def _following_calls(self, call: Callable[..., Any]) -> Callable[..., Any]:
        torch, thread, attention = self._torch, self._thread, self._torch.nn.MultiheadAttention

        @functools.wraps(call)
        def follow(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if module_state.is_compiling(torch):
                return call(module, *arguments, **keywords)
            if type(module) is attention and keywords.get("need_weights", len(arguments) < 5):
                self._note_need_weights()
            if getattr(thread, "is_in_model", False):
                return call(module, *arguments, **keywords)
            if self._backward_passes:
                found.recomputes = True
                return call(module, *arguments, **keywords)
            forward = self._note_call(module, arguments, keywords)
            thread.is_in_model = True
            if forward:
                window.before_call()
            try:
                result = call(module, *arguments, **keywords)
            finally:
                thread.is_in_model = False
            if forward:
                window.after_call(forward.model)
            if forward and not forward.trained:
                self._note_result(forward, result)
            return result

        return follow

    def _note_need_weights(self) -> None:
        """Record a call of nn.MultiheadAttention that asks for the attention weights."""
        caller = sys._getframe(2)
        place = Place(caller.f_code.co_filename, caller.f_lineno)
        if is_users(place.file) and place not in found.weighings:
            found.weighings.append(place)

    def _note_call(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Forward | None:
        number = self._model_index(module)
        if number is None:
            return None
        rows = [tensor.shape[0] for tensor in self._tensors([arguments, keywords]) if tensor.dim()]
        stack = users_stack()
        key = (number, *stack)
        if key not in self._forwards and len(self._forwards) < _MOST_NOTED:
            torch, batch = self._torch, rows[0] if len(set(rows)) == 1 else 0
            given = {**{str(position): each for position, each in enumerate(arguments)}, **keywords}
            floats = [name for name, each in given.items() if torch.is_tensor(each) and each.dtype == torch.float32]
            variables = next(map(_variables, _users_frames()), {})
            batched = [
                name for name, each in variables.items() if type(each) is torch.Tensor and each.shape[:1] == (batch,)
            ]
            loaders = [name for name, each in variables.items() if self._is_sized_loader(each)]
            self._forwards[key] = Forward(stack, number, batch, floats, batched, loaders, torch.is_autocast_enabled())
            self._forwards[key].collections = [
                name for name, each in variables.items() if self._holds_batch(each, batch)
            ]
            tokens: Any = keywords.get("input_ids")
            self._forwards[key].length = tokens.shape[-1] if torch.is_tensor(tokens) and tokens.dim() else 0
            found.forwards.append(self._forwards[key])
        if forward := self._forwards.get(key):
            self._latest[number, self._torch.is_grad_enabled()] = forward
            forward.calls += 1
            forward.samples += rows[0] if rows else 1
        return forward

    def note_shortened_call(self, module: Any, arguments: Any, keywords: Any) -> None:
        """Count a call that wasn't run with those that it repeats."""
        if forward := self._latest.get((self._model_index(module), self._torch.is_grad_enabled())):
            window.repeat_call(forward.model, forward.trained)
            forward.calls += 1
            forward.samples += next((each.shape[0] for each in self._tensors([arguments, keywords]) if each.dim()), 1)

    def _holds_batch(self, thing: Any, batch: int) -> bool:
        # isinstance would ask a proxy for its class, which runs its code.
        if not issubclass(type(thing), (list, tuple, dict, UserDict)):
            return False
        parts = itertools.islice(thing.values() if isinstance(thing, Mapping) else thing, _MOST_NOTED)
        return any(type(each) is self._torch.Tensor and each.shape[:1] == (batch,) for each in parts)

    def _is_sized_loader(self, thing: Any) -> bool:
        data = self._torch.utils.data
        return issubclass(type(thing), data.DataLoader) and not isinstance(thing.dataset, data.IterableDataset)

    def _note_result(self, forward: Forward, result: Any) -> None:
        def note_training(gradients: object) -> None:
            forward.trained = True

        forward.returns_tensor = self._torch.is_tensor(result)
        for tensor in self._tensors(result):
            if tensor.grad_fn is not None:
                forward.has_graph = True
                tensor.grad_fn.register_prehook(note_training)

    def _model_index(self, module: Any) -> int | None:
        """Return a model's index in `found.models`, adding it if it is new.

        None if it has no parameters or doesn't fit.
        """
        reference, number = self._models.get(id(module), (None, None))
        if reference is not None and reference() is module:
            return number
        if next(module.parameters(), None) is None or len(found.models) == _MOST_NOTED:
            return None
        model = models.describe(self._torch, module, lambda each: self._made_at(each) or [], _names_of(module))
        for callback in on_model:
            callback(module, model)
        codes = (getattr(type(part).forward, "__code__", None) for part in module.modules())
        code_files.update(code.co_filename for code in codes if code and is_users(code.co_filename))
        self._models[id(module)] = weakref.ref(module), len(found.models)
        found.models.append(model)
        return len(found.models) - 1

    def _tensors(self, value: Any, depth: int = 0) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
        elif depth < _DEEPEST_ARGUMENT and isinstance(value, (list, tuple, Mapping)):
            for part in value.values() if isinstance(value, Mapping) else value:
                yield from self._tensors(part, depth + 1)

    def _following_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def follow(*arguments: Any, **keywords: Any) -> Any:
            if not self._backward_passes:
                found.passes += 1
                for callback in on_backward:
                    callback(arguments[0])
                if (stack := users_stack()) not in found.backwards and len(found.backwards) < _MOST_NOTED:
                    found.backwards.append(stack)
            self._backward_passes += 1
            try:
                return backward(*arguments, **keywords)
            finally:
                self._backward_passes -= 1

        return follow

    def _following_loaders(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def follow(loader: Any, *arguments: Any, **keywords: Any) -> None:
            construct(loader, *arguments, **keywords)
            noted = Loader(users_stack(), loader.batch_size or 0)
            if noted.batch and noted not in found.loaders and len(found.loaders) < _MOST_NOTED:
                found.loaders.append(noted)

        return follow

    def _note_step(self, optimizer: Any, *arguments: Any) -> None:
        if optimizer in self._stepped or len(found.optimizers) == _MOST_NOTED:
            return
        self._stepped.add(optimizer)
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        found.trained += sum(parameter.numel() for parameter in parameters if parameter.grad is not None)
        kind = type(optimizer)
        taken = inspect.signature(kind.__init__).parameters
        options = {name: optimizer.defaults.get(name) for name in ("fused", "foreach") if name in taken}
        library = kind.__module__.partition(".")[0]
        has_state = kind.__name__ != "SGD" or bool(optimizer.defaults.get("momentum"))
        made = self._made_at(optimizer) or []
        found.optimizers.append(OptimizerInfo(kind.__name__, library, made, users_stack(), options, has_state))


@functools.lru_cache(maxsize=None)
def is_users(file: str) -> bool:
    """Return whether a file is the user's. Generated code, such as a dataclass's, has a name in angle brackets."""
    if file.startswith("<") or is_ours(file):
        return False
    return call_sites.from_stack([call_sites.Frame(file, 0, "")]).user_line is not None


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = {**frame.f_globals, **own}
    # Before Python 3.13 that made a copy, which would keep a function's dead tensors until the function ends.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict:
        own.clear()
    return variables


def _names_of(module: Any) -> list[str]:
    """Return the user's variables, and attributes of those, that refer to the module."""
    names = []
    for variables in map(_variables, _users_frames()):
        for name, value in variables.items():
            if value is module:
                names.append(name)
            elif not issubclass(type(value), (type, type(sys))):
                names += [f"{name}.{attribute}" for attribute, each in _attributes(value) if each is module]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def _attributes(thing: Any) -> list[tuple[str, Any]]:
    """Return an object's attributes without calling any of its own code, unless it is an nn.Module."""
    if issubclass(type(thing), sys.modules["torch"].nn.Module):
        return list(thing.named_children())
    try:
        return list(object.__getattribute__(thing, "__dict__").items())
    except AttributeError:
        return []
