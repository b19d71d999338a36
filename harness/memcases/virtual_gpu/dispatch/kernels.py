"""The kernel that replaces almost every CUDA op: it allocates what the real one would, and computes little.

Start at `PlannedKernel._run`. The first call with given shapes and dtypes makes a plan of its allocations (planner.py),
and later calls reuse it. If the inputs' values are known and small, the op also runs on the host. Otherwise its results
are unknown, or get placeholder values. native/shortcut.h repeats such calls without coming here. An op
that can't be planned falls through to torch's own host code.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import torch

from memcases.patching import internals
from memcases.patching.threads import OneThread
from memcases.profiler.advise import effort
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.kernel_plans import Plan, Slot
from memcases.virtual_gpu.device.unsupported import NEEDS_HOST_CODE
from memcases.virtual_gpu.dispatch import planner, shapes
from memcases.virtual_gpu.values.known_values import Guess, KnownValues
from memcases.virtual_gpu.values.placeholders import Placeholders

_Tensor = torch.Tensor
_MOST_PLANS = 2048
_ONE_NEW_TENSOR = Slot(True, 0)
_MOST_REDUCED = 1 << 28
_DRAWN_LATER = (torch.float32, torch.float64, torch.int32, torch.int64)


class VirtualGpu(NamedTuple):
    """What a kernel works with: the GPUs, the known values, and the placeholders for unknown ones."""

    devices: VirtualDevices
    values: KnownValues
    placeholders: Placeholders


class PlannedKernel:
    """The CUDA kernel of one op. Most ops are never called, so nothing is worked out before the first call."""

    def __init__(self, overload: str, gpu: VirtualGpu) -> None:
        self._overload, self._gpu = overload, gpu
        self._virtual_devices, self._values, self._placeholders = gpu
        self._plans: dict[Any, Plan] = {}
        self._op: Any = None
        # Whether torch's own host code can run this op, and whether it does.
        self.has_host_code = self._falls_through = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Run a call from native/shortcut.h, and tell it how to repeat the call where that needs no arguments."""
        tensors: list[Any] = []
        result, plan = self.run(arguments, keywords, tensors)
        if plan and not plan.resizes and not self._switches:
            repeat = functools.partial(_repeat, plan, self._virtual_devices)
            self._virtual_devices.backend.offer_repeat(repeat, len(tensors), len(plan.outputs), self._elementwise)
        return result

    def without_shortcut(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(arguments, keywords, [])[0]

    def run(self, arguments: Any, keywords: dict[str, Any], tensors: list[Any]) -> tuple[Any, Plan | None]:
        """Return the result, and the plan if the call did nothing but follow it. Its tensors are added to `tensors`."""
        with OneThread():
            return self._run(arguments, keywords, tensors)

    def _run(self, arguments: Any, keywords: dict[str, Any], tensors: list[Any]) -> tuple[Any, Plan | None]:
        if self._op is None:
            self._prepare()
        if self._falls_through:
            return self._fall_through(arguments, keywords), None
        key: Any = (torch.get_default_dtype(), _signature(arguments, tensors, self._elementwise))
        if keywords:
            key = (key, *keywords, _signature(keywords.values(), tensors, self._elementwise))
        if self._switches:
            key = (key, self._switches())
        plan = self._plans.get(key)
        if plan is None:
            self._placeholders.sizes.meet(tensors)
            # Modes stay on: a meta kernel may import torch._dynamo, which uses one as it loads.
            with internals.without_subclass_overrides():
                if self._shaped_by_data:
                    return self._run_on_host(arguments, keywords, tensors), None
                plan = self._plan(arguments, keywords)
            if plan is None:
                return self._fall_through(arguments, keywords), None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if any(tensor.is_cuda for tensor in tensors):
                self._plans[key] = plan

        computed = None
        known = all(self._values.known(tensors[position]) for position in plan.reads)
        if known:
            with internals.without_overrides():
                if self._random and not plan.reads and self._draw_later(plan, arguments, keywords):
                    return arguments[0], None
                if self._is_affordable(plan, tensors):
                    computed = self._compute(plan, arguments, keywords, tensors)
        guesses = None if known else self._guesses(plan, arguments, keywords, tensors)
        result = self._carry_out(plan, tensors, computed)
        if guesses:
            written = [tensors[position] for position in plan.writes]
            for tensor, guess in zip(_changed(plan, result, written), guesses):
                if guess.value.shape == tensor.shape:
                    self._values.write_guess(tensor, guess)
        is_plain = not known
        if computed is None and self._make_placeholder:
            with internals.without_overrides():
                is_plain &= bool(self._make_placeholder(self._gpu, self._name, arguments, result))
        return result, plan if is_plain else None

    def _prepare(self) -> None:
        op, overload = internals.find_op(self._overload), self._overload.partition(".")[2]
        self._name, self._entry = shapes.op_name(op), shapes.entry_of(op)
        self._label = f"{self._name}.{overload}" if overload else self._name
        self._pointwise = torch.Tag.pointwise in op.tags or self._entry.pointwise
        self._elementwise = self._pointwise or self._entry.ignores_numbers
        self._random = torch.Tag.nondeterministic_seeded in op.tags
        self._multiplies = self._name.endswith(("mm", "convolution"))
        declared = self._entry.shaped_by_data
        self._shaped_by_data = torch.Tag.dynamic_output_shape in op.tags if declared is None else declared
        self._make_placeholder, self._switches = self._entry.stand_in, self._entry.switches
        is_view = any(each.alias_info and not each.alias_info.is_write for each in internals.schema_of(op).returns)
        self._falls_through = is_view or self._entry.never_planned or (self._entry.host_code and self.has_host_code)
        self._op = op

    def _plan(self, arguments: Any, keywords: dict[str, Any]) -> Plan | None:
        try:
            return planner.infer_plan(self._op, arguments, keywords, self._virtual_devices)
        except NotImplementedError:
            self._falls_through = self.has_host_code
            return None

    def _fall_through(self, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Run the host code of torch's own CUDA kernel, on the runtime of null_cuda/."""
        backend = self._virtual_devices.backend
        if not self.has_host_code:
            why = "torch has no CUDA kernel for it." if backend.runs_host_code else NEEDS_HOST_CODE
            self._placeholders.stop(f"the virtual GPU can't tell what {self._label} returns. {why}")
        backend.fall_through(True)
        try:
            return internals.call_cuda_kernel(self._op, arguments, keywords)
        finally:
            backend.fall_through(False)

    def _run_on_host(self, arguments: Any, keywords: dict[str, Any], tensors: list[Any]) -> Any:
        """Run an op such as nonzero, whose results have a shape only once they have values."""
        unknown = next((tensor for tensor in tensors if not self._values.known(tensor)), None)
        device = planner.device_of(self._op, tensors, keywords, self._virtual_devices)
        self._virtual_devices.wait_for_stream(device.index)
        if unknown is not None:
            if not self._entry.bound or self._placeholders.refuses:
                self._placeholders.stop_for_data(self._name, unknown)

            def carry_out(result: Any) -> Any:
                meta = shapes.each(shapes.without_data, (arguments, keywords))
                plan = planner.make_plan(self._op, tensors, meta, result, device, self._virtual_devices)
                return self._carry_out(plan, tensors, None)

            return self._entry.bound(self._gpu, planner.by_name(self._op, (arguments, keywords)), carry_out)
        if self._name != "bincount" and any(map(self._values.is_made_up, tensors)):
            self._placeholders.meet_routing()
        on_host = shapes.each(self._host_copy, (arguments, keywords))
        result = shapes.call(self._op, *on_host)
        plan = planner.make_plan(self._op, tensors, on_host, result, device, self._virtual_devices)
        return self._carry_out(plan, tensors, _computed(plan, on_host, result))

    def _draw_later(self, plan: Plan, arguments: Any, keywords: dict[str, Any]) -> bool:
        """Put off filling a tensor with random numbers, and return whether that worked. Only the seed is drawn now."""
        if not plan.small or plan.outputs or plan.resizes or not self._name.endswith("_"):
            return False
        op, numbers = self._op, arguments[1:]
        seeds: list[int] = []

        def fill(on_host: Any) -> None:
            op(on_host, *numbers, **{**keywords, "generator": internals.NativeGenerator().manual_seed(*seeds)})

        if arguments[0].dtype not in _DRAWN_LATER or not self._values.write_later(arguments[0], fill):
            return False
        generator = self._host_copy(keywords.get("generator"))
        seeds.append(int(torch.randint(1 << 62, (), generator=generator, device="cpu")))
        return True

    def _is_affordable(self, plan: Plan, tensors: list[Any]) -> bool:
        """Return whether to compute this call: always for ids and masks, but only for a while for a small model."""
        if not plan.small or not any(tensor.is_floating_point() for tensor in tensors):
            return True
        is_learning = (
            self._multiplies or self._virtual_devices.in_optimizer or any(each.requires_grad for each in tensors)
        )
        return not is_learning or self._placeholders.can_afford(tensors)

    def _compute(self, plan: Plan, arguments: Any, keywords: dict[str, Any], tensors: list[Any]) -> list[Any] | None:
        """Return the values of the new and the written tensors, where the inputs are known and it costs little."""
        convert: Callable[[Any], Any] = self._host_copy
        if not plan.small:
            if self._random or any(self._values.uniform(tensors[position]) is None for position in plan.reads):
                return None
            if self._pointwise:
                convert = self._single_value
            elif self._entry.reduces_one_value and not plan.writes and tensors[0].numel() <= _MOST_REDUCED:
                convert = self._expanded
            else:
                return None
        on_host = shapes.each(convert, (arguments, keywords))
        try:
            return _computed(plan, on_host, shapes.call(self._op, *on_host))
        except RuntimeError as error:
            # A bad index is the program's own error. Anything else is a dtype or an op that only CUDA has.
            if "out of bounds" in str(error) or "out of range" in str(error):
                raise
            return None

    def _guesses(self, plan: Plan, arguments: Any, keywords: dict[str, Any], tensors: list[Any]) -> list[Guess] | None:
        """Carry guesses through logic and counting, so that `~done` or `count + 1` agrees with what was guessed."""
        if not plan.small or self._entry.compares or self._random:
            return None
        given = []
        for position in plan.reads:
            if not self._values.known(tensor := tensors[position]):
                if tensor.is_floating_point() or not (guess := self._values.guess(tensor)):
                    return None
                given.append(guess)
        types = [*(output.dtype for output in plan.outputs), *(tensors[position].dtype for position in plan.writes)]
        if any(dtype.is_floating_point or dtype.is_complex for dtype in types):
            return None
        try:
            with internals.without_overrides():
                computed = self._compute(plan, arguments, keywords, tensors)
        except (RuntimeError, IndexError):
            return None  # A guess that is out of range is no error of the program's.
        told, is_arbitrary = any(guess.told for guess in given), any(guess.is_arbitrary for guess in given)
        # A guessed count is an upper bound, so subtracting it gives no upper bound.
        is_arbitrary |= self._name.rstrip("_") in ("sub", "rsub", "neg")
        return [Guess(value, told, is_arbitrary) for value in computed or ()]

    def _host_copy(self, value: Any) -> Any:
        if isinstance(value, _Tensor):
            if self._values.known(value):
                return self._values.read(value).clone(memory_format=torch.contiguous_format)
            if guess := self._values.guess(value):
                return guess.value.clone(memory_format=torch.contiguous_format)
            return torch.empty(value.shape, dtype=value.dtype, device="cpu")
        if isinstance(value, internals.NativeGenerator) and value.device.type != "cpu":
            return None
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def _single_value(self, value: Any) -> Any:
        if not isinstance(value, _Tensor):
            return value
        single = self._values.uniform(value) if self._values.known(value) else None
        single = torch.zeros((), dtype=value.dtype, device="cpu") if single is None else single.clone()
        # Tensors without dimensions count for less when dtypes are promoted.
        return single.reshape(1) if value.dim() else single

    def _expanded(self, value: Any) -> Any:
        return self._values.read(value) if isinstance(value, _Tensor) else value

    def _carry_out(self, plan: Plan, tensors: list[Any], computed: list[Any] | None) -> Any:
        """Allocate as the plan says, store the computed values or forget the old ones, and return the op's result."""
        for position, (shape, stride, _, _) in plan.resizes:
            tensors[position].resize_(shape).as_strided_(shape, stride)
        made = _allocate(plan, self._virtual_devices) if plan.steps or plan.outputs else []
        if plan.effort:
            effort.spent.update(plan.effort)
        if computed is None:
            for position in plan.writes:
                self._values.forget(tensors[position])
        else:
            with internals.without_overrides():
                is_made_up = any(self._values.is_made_up(tensors[position]) for position in plan.reads)
                for tensor, value in zip([*made, *(tensors[position] for position in plan.writes)], computed):
                    if not tensor.is_cuda:
                        continue
                    if value.shape == tensor.shape or (value.numel() == 1 and not plan.small):
                        self._values.write(tensor, value)
                        if is_made_up:
                            self._values.mark_made_up(tensor)
                    else:
                        self._values.forget(tensor)
        return made[0] if plan.result == _ONE_NEW_TENSOR else _assemble(plan.result, made, tensors)


def _signature(values: Any, tensors: list[Any], ignore_numbers: bool) -> Any:
    """Return a cache key of all that a plan depends on. The tensors among `values` are appended to `tensors`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, _Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype, value.get_device()))
        elif kind is list or kind is tuple:
            key.append(_signature(value, tensors, ignore_numbers))
        elif kind is int or kind is float:
            key.append(kind if ignore_numbers else (kind, value))
        else:
            key.append(None if kind is internals.NativeGenerator else value)
    return tuple(key)


def _allocate(plan: Plan, devices: VirtualDevices) -> list[Any]:
    made = []
    addresses = devices.take(plan.device, plan.steps, len(plan.outputs))
    for address, (shape, stride, dtype, device) in zip(addresses, plan.outputs):
        devices.backend.hand_over(address)
        made.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
    return made


def _repeat(plan: Plan, devices: VirtualDevices, *blocks: int) -> list[int] | None:
    """Carry a plan out for native/shortcut.h, or return None if the call may have values to compute."""
    contents = devices.contents
    for position in plan.reads:
        if blocks[position] and blocks[position] not in contents:
            break
    else:
        return None
    addresses = devices.take(plan.device, plan.steps, len(plan.outputs)) if plan.steps else [0] * len(plan.outputs)
    for position in plan.writes:
        contents.pop(blocks[position], None)
    if plan.effort:
        effort.spent.update(plan.effort)
    return addresses


def _computed(plan: Plan, on_host: Any, result: Any) -> list[Any] | None:
    """Line the host's results up with the plan's new tensors, followed by those that it writes."""
    inputs = list(shapes.tensors_in(on_host))
    return _changed(plan, result, [inputs[position] for position in plan.writes]) or None


def _changed(plan: Plan, result: Any, written: list[Any]) -> list[Any]:
    """Return the new tensors followed by the written ones, or nothing if the new ones don't match the plan."""
    new = [tensor for tensor in shapes.tensors_in(result) if not any(tensor is other for other in written)]
    if not plan.outputs:
        return written
    return [*new, *written] if len(new) == len(plan.outputs) else []


def _assemble(template: Any, made: Sequence[Any], tensors: Sequence[Any]) -> Any:
    if type(template) is Slot:
        return (made if template.is_new else tensors)[template.position]
    if isinstance(template, (list, tuple)):
        return type(template)([_assemble(item, made, tensors) for item in template])
    return template
