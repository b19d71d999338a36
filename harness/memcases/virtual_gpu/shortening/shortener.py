"""Decide for each outermost model call whether to run it, or only to make its outputs. Start at `Shortener.call`.

A call is shortened if one that was measured covers it: the same settings, inputs no larger, and no more memory in use.
It then can't raise the peak. hidden.py accounts for the memory that it leaves out.
"""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import weakref
from typing import Any, Callable, NamedTuple, Sequence

import torch

from memcases.allocator.sizes import MIN_BLOCK
from memcases.patching import module_state
from memcases.profiler.profiler import Profiler
from memcases.protocol.events import Shortened
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.shortening import outputs
from memcases.virtual_gpu.shortening.evidence import Allocations, Evidence, Measurement
from memcases.virtual_gpu.shortening.gradients import Gradients, gradients_of
from memcases.virtual_gpu.shortening.hidden import Graph, HiddenMemory
from memcases.virtual_gpu.shortening.inputs import Inputs, describe, outline
from memcases.virtual_gpu.shortening.outputs import Outputs
from memcases.virtual_gpu.shortening.settings import Settings, elements_kept
from memcases.virtual_gpu.values.known_values import address_of

# One call in this many is run in full anyway, in case the model depends on something that Settings doesn't see.
_CALLS_BETWEEN_CHECKS = 1000
# After a new call in the middle of another's graph, this many more are run in full.
_CALLS_TO_SETTLE = 32
_MOST_KINDS = 1024
# A call is read through arbitrary objects. If that fails it is run in full, and the program goes on.
_reading_anything = contextlib.suppress(Exception)


class _Model:
    """What is known of one model, which was first called in this step."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self._settings: Settings | None = None
        self.evidence: dict[Any, Evidence] = {}
        self.gradients: Gradients = {}
        self.reads_data = False
        self._modes_met: set[tuple[bool, bool]] = set()
        # The grad modes in which its calls have collectives, so that all ranks must treat them alike.
        self.collective: set[bool] = set()

    def settings(self, model: Any, others: Sequence[Any]) -> tuple[int, int] | None:
        """Read its settings. `others` are objects whose methods run in its calls too."""
        for _ in range(2):
            with _reading_anything:
                self._settings = self._settings or Settings(model, others)
                return self._settings.read(with_buffers=self.reads_data)
            self._settings = None
        return None

    def note_full_call(self, model: Any) -> None:
        """Look at the model anew after its first call in each mode, which may have given it attributes."""
        if (mode := (model.training, torch.is_grad_enabled())) not in self._modes_met:
            self._modes_met.add(mode)
            self._settings = None

    def evidence_for(self, key: Any) -> Evidence:
        if key not in self.evidence:
            if len(self.evidence) >= _MOST_KINDS:
                self.evidence = {each: kept for each, kept in self.evidence.items() if kept.leaves_nothing}
            self.evidence[key] = Evidence()
        return self.evidence[key]


class _Call(NamedTuple):
    """A call that is about to be made. `level` is the memory in use, and `tensors` are its arguments'."""

    known: _Model
    evidence: Evidence
    inputs: Inputs | None
    tensors: list[Any]
    level: int


class _Counters(NamedTuple):
    """Running totals, whose differences show what a call did."""

    allocations: int
    requested: int
    reads: int
    collectives: int
    backward_passes: int
    generators: Any


class _Repeat(torch.autograd.Function):  # type: ignore[misc]  # (torch has no types here)
    """A shortened call in the autograd graph. Its backward pass gives gradients only to the call's inputs."""

    @staticmethod
    def forward(context: Any, call: Any, anchor: Any, *tensors: Any) -> tuple[Any, ...]:
        context.hidden, context.reach, views, made = call
        context.given = [(each.shape, each.dtype, each.device) for each in tensors]
        context.mark_non_differentiable(*(each for each, view in zip(made, views) if not view.requires_grad))
        context.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        context.reach()
        with context.hidden.unwatched() if context.given else contextlib.nullcontext():
            return (None, None, *(context.hidden.unknown(*each) for each in context.given))


class Shortener:
    """Shortens the calls of this process's models on the GPU `device`. `on_call` is told of each."""

    def __init__(self, profiler: Profiler, gpu: VirtualGpu, device: int, on_call: Callable[[], None]) -> None:
        self._profiler, self._gpu, self._devices, self._device = profiler, gpu, gpu.devices, device
        self._allocator, self._on_call = gpu.devices.allocators[device], on_call
        self.hidden = HiddenMemory(profiler, gpu, device)
        # By the model's id, and whether the call is of more than the model.
        self._models: dict[tuple[int, bool], _Model] = {}
        self._last_shortened = self._next_check = self._settled_at = 0
        self._full_calls = frozenset(profiler.job.full_calls)
        self._last_covered: Evidence | None = None
        self._cache, self._resets = self._cache_so_far(), self._allocator.peak_resets
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        profiler.on_finish.append(self._report)

    def call(self, model: Any, run: Callable[[], Any], given: tuple[Any, Any], others: Sequence[Any] = ()) -> Any:
        """Return the result of `run`, or else one just like it. `given` are the call's arguments and keywords."""
        hidden = self.hidden
        if (
            module_state.is_compiling(torch)
            or hidden.is_busy
            or hidden.in_backward
            or threading.current_thread() is not threading.main_thread()
        ):
            return run()
        hidden.number += 1
        self._on_call()
        self._notice_changes()
        if _is_one_of_a_kind(model):
            hidden.reveal()
            with hidden.unwatched():
                return run()
        known = self._known(model, others)
        tensors: list[Any] = []
        inputs = settings = kind = held = kept = None
        with _reading_anything, module_state.without_overrides(torch):
            inputs = describe(given, self._gpu.values, tensors, reads_data=known.reads_data)
            settings = known.settings(model, others) if inputs else None
            kind = inputs and settings and (inputs.kind, settings, _modes(), hidden.owed.has_gradients(known.gradients))
        call = _Call(known, known.evidence_for(kind) if kind else Evidence(), inputs, tensors, hidden.level())
        covering = call.evidence.covering(inputs, call.level - hidden.slack()) if inputs else None
        returned = call.evidence.outputs_for(inputs) if inputs and covering else None
        if not returned and hidden.graphs:
            self._settled_at = hidden.number + _CALLS_TO_SETTLE
        is_shortened = bool(returned) and self._may_shorten(known)
        if torch.is_grad_enabled() in known.collective:
            is_shortened = self._devices.vote(is_shortened)
        if is_shortened and covering and returned:
            self._profiler.note_shortened_call(model, *given)
            return self._shortened(call, covering, returned)

        hidden.reveal()
        hidden.wants_full_call, self._next_check = False, hidden.number + _CALLS_BETWEEN_CHECKS
        self._last_covered, before = call.evidence if covering else None, self._counters()
        with _reading_anything, module_state.without_overrides(torch):
            held, kept = outline(given), elements_kept(model) if settings else None
        # The call may replace a cache in its arguments, and must be able to free the old one.
        references = list(map(weakref.ref, tensors))
        tensors.clear()
        with hidden.unwatched():
            result = run()
        tensors += (each() for each in references)
        with _reading_anything, module_state.without_overrides(torch):
            known.note_full_call(model)
            # A call that changes the model's settings or its arguments, or grows a cache, must go on doing so.
            after = known.settings(model, others) if settings and outline(given) == held else None
            is_pure = settings and after and after[0] == settings[0] and elements_kept(model) <= (kept or 0)
            self._note(model, call if is_pure else call._replace(inputs=None), before, result)
        return result

    def _known(self, model: Any, others: Sequence[Any]) -> _Model:
        key = id(model), bool(others)
        if key not in self._models:
            self._models[key] = _Model(self._profiler.events.step)
            weakref.finalize(model, self._models.pop, key)
            weakref.finalize(model, self.hidden.owed.by_model.pop, id(model), None)
        return self._models[key]

    def _may_shorten(self, known: _Model) -> bool:
        hidden, number, step = self.hidden, self.hidden.number, self._profiler.events.step
        if number in self._full_calls or number >= (self._profiler.job.full_from or sys.maxsize):
            return False
        if number < self._settled_at or self._devices.has_pipeline or sum(self._devices.used()) > 1:
            return False
        if self._devices.has_used_malloc:
            return False
        # With accumulation, only a whole step shows whether a model has collectives.
        if self._profiler.world and step < known.first_step + 2:
            return False
        # A real graph's backward pass must meet real gradients. One that has outlived two steps won't have such a pass.
        if any(graph.size is None and graph.step + 2 > step for graph in hidden.graphs.values()):
            return False
        return not ((hidden.wants_full_call or number >= self._next_check) and hidden.can_be_revealed)

    def _shortened(self, call: _Call, covering: Measurement, returned: Outputs) -> Any:
        hidden = self.hidden
        self._last_shortened = hidden.number
        try:
            with hidden.unwatched():
                made = returned.tensors(self._gpu, self._device)
        except torch.cuda.OutOfMemoryError:
            hidden.inexact.add(hidden.number)
            raise
        if returned.requires_grad:
            size = covering.graph_at(call.level)
            reach = hidden.follow(Graph(hidden.number, self._profiler.events.step, call.evidence, size))
            trained = (each for each in call.tensors if each.requires_grad)
            made = _Repeat.apply((hidden, reach, returned.views, made), self._anchor, *trained)
        if call.evidence.has_own_backward:
            hidden.owe(call.evidence, hidden.number)
        return returned.result(made, call.tensors)

    def _note(self, model: Any, call: _Call, before: _Counters, result: Any) -> None:
        """Add a call that was run in full to the evidence, and follow its graph."""
        known, evidence, inputs, tensors, level = call
        after, hidden = self._counters(), self.hidden
        if after.collectives != before.collectives:
            known.collective.add(torch.is_grad_enabled())
        if after.reads != before.reads and not known.reads_data:
            known.reads_data, inputs = True, None
        made: list[Any] = []
        is_wanted = inputs or torch.is_grad_enabled()
        returned = outputs.record(result, tensors, self._gpu, before.allocations, made) if is_wanted else None
        kept = frozenset(self._devices.block(address_of(each)).tag.step for each in made) if returned else frozenset()
        allocations, reference = (
            [Allocations(range(before.allocations + 1, after.allocations + 1), kept)],
            weakref.ref(model),
        )

        def after_backward(numbers: range, is_collective: bool) -> None:
            allocations.append(Allocations(numbers))
            if is_collective:
                known.collective.add(True)
            if (alive := reference()) is not None:
                evidence.note_gradients(
                    gradients_of(alive), is_trained=any(p.requires_grad for p in alive.parameters())
                )
                known.gradients = hidden.owed.by_model[id(alive)] = evidence.gradients or {}

        if after.backward_passes != before.backward_passes:
            evidence.has_own_backward = True
            after_backward(range(0), False)
        if nodes := [each.grad_fn for each in made if each.grad_fn]:
            graph = Graph(hidden.number, self._profiler.events.step, evidence, None)
            graph.after_backward, reach = after_backward, hidden.follow(graph)
            for node in nodes:
                node.register_prehook(reach)
        if inputs and returned:
            held = hidden.level() - level - returned.size - MIN_BLOCK * returned.blocks
            totals = after.allocations - before.allocations, after.requested - before.requested
            is_random = after.generators != before.generators
            measured = Measurement(inputs.sizes, level, held, totals[1])
            evidence.add(inputs, measured, returned, totals, is_random=is_random)
            blocks: Any = self._allocator.live_blocks()
            evidence.look_for_leftovers(allocations, (block.tag.step for block in blocks if block.tag))

    def _counters(self) -> _Counters:
        numpy, devices = sys.modules.get("numpy.random"), self._devices
        generators = (
            random.getstate(),
            torch.get_rng_state()[:64].tolist(),
            numpy and numpy.get_state(False)["state"].get("pos"),
        )
        totals = devices.allocation_count(self._device), self._allocator.sum_of_rises("requested")
        return _Counters(*totals, devices.reads, devices.collectives, self._profiler.backward_passes(), generators)

    def _cache_so_far(self) -> tuple[int, int]:
        return self._allocator.peak_reserved, self._allocator.retries

    def _notice_changes(self) -> None:
        """Measure again after the peaks were reset, as a phase does, or after a covered call made the cache grow."""
        cache = self._cache_so_far()
        if self._resets != self._allocator.peak_resets:
            self._resets = self._allocator.peak_resets
            for known in list(self._models.values()):
                for evidence in known.evidence.values():
                    evidence.forget_peaks()
        elif self._last_covered and self._cache != cache:
            self._last_covered.doubt()
        self._cache, self._last_covered = cache, None

    def _report(self) -> None:
        if self._profiler.last_oom:
            self.hidden.reveal()
        self.hidden.reveal_gradients()
        self._profiler.events.emit(Shortened(self.hidden.number, self._last_shortened, sorted(self.hidden.inexact)))


def _is_one_of_a_kind(model: Any) -> bool:
    """Return whether a call must be run in full, and says nothing of any other."""
    # DDP broadcasts its buffers only in an evaluation's first call. Ranks may then make any number, so none may vote.
    begins_evaluation = not torch.is_grad_enabled() and getattr(model, "require_forward_param_sync", False)
    # Under vmap, a tensor's shape hides its size.
    return bool(begins_evaluation or torch._C._are_functorch_transforms_active())


def _modes() -> tuple[Any, ...]:
    dtype = None
    if torch.is_autocast_enabled():
        is_new = hasattr(torch, "get_autocast_dtype")
        dtype = torch.get_autocast_dtype("cuda") if is_new else torch.get_autocast_gpu_dtype()
    cuda = torch.backends.cuda
    kernels = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), torch._C._get_cudnn_enabled()
    is_capturing = torch.cuda.is_current_stream_capturing()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), dtype, kernels, is_capturing
