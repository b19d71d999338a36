"""The two fixes that lower precision: `autocast`, and `half_weights`, which keeps the weights in 16 bits.

Both prefer bfloat16. On a GPU without it, autocast uses float16, and a training loop also gets a GradScaler.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from memcases.protocol.trials import Forward
from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import differs
from memcases.searches.advise.loops import (
    Step,
    backward_places,
    clears_gradients,
    find_step,
    forward_path,
    model_call,
    one_for_each_line,
)
from memcases.searches.advise.source_edits import Inapplicable, SourceFile, calls_in

# transformers renamed from_pretrained's `torch_dtype` in this version.
_TAKES_DTYPE = [4, 56]
_IN_16_BITS = differs("matrix products are computed in 16 bits")


def autocast(draft: Draft, level: int) -> Applied:
    program = draft.program
    if all(each.autocast for each in program.forwards) or _is_mixed(draft):
        raise Inapplicable("The program uses autocast already.")
    _require_float32(draft)
    if not program.trains and program.models[0].is_spread:
        raise Inapplicable("It adds 16-bit copies to weights that fill the GPUs already. Convert them instead.")
    dtype, short = ("bfloat16", "bf16") if program.has_bfloat16 else ("float16", "fp16")
    header = f'with torch.autocast("cuda", dtype=torch.{dtype}):'
    if program.trainer:
        draft.trainer[short] = True
    elif trainer := draft.call(program.survey.lightning, "Trainer"):
        trainer[0].set_keyword(trainer[1], "precision", '"bf16-mixed"' if program.has_bfloat16 else '"16-mixed"')
    elif program.trains and _turn_on_own_autocast(draft):
        return Applied("its own autocast, turned on", _IN_16_BITS)
    elif program.trains:
        for place in backward_places(draft):
            _split_backward(find_step(draft, place))
            step = find_step(draft, place)
            forward = step.passes[:-1]
            while forward[1:] and clears_gradients(forward[-1]):
                forward.pop()
            step.source.wrap(forward, header)
            step.source.prepare("import torch")
            if not program.has_bfloat16:
                _scale_gradients(draft, find_step(draft, place))
    else:
        for place in dict.fromkeys(each.stack[0] for each in program.forwards if each.stack and not each.autocast):
            source = draft.source(place.file)
            source.separate(place.line)
            source.wrap([spot.statement for spot in forward_path(source, place.line)[-1:]], header)
            source.prepare("import torch")
    return Applied(f"autocast to {dtype}", _IN_16_BITS)


def half_weights(draft: Draft, level: int) -> Applied:
    program = draft.program
    _require_float32(draft)
    dtype = "bfloat16" if program.has_bfloat16 or program.trains else "float16"
    if _is_mixed(draft) and program.trainer and program.trainer.values.get("fp16"):
        raise Inapplicable("fp16 training needs its weights in float32.")
    for model in (each for each in program.survey.models if each.dtype == "float32"):
        if model.pretrained is not None and (loading := draft.call(model.loaded, "from_pretrained")):
            source, call = loading
            given = [each.arg for each in call.keywords if each.arg in ("dtype", "torch_dtype")]
            usual = "dtype" if program.survey.transformers >= _TAKES_DTYPE else "torch_dtype"
            source.set_keyword(call, given[0] if given else usual, f"torch.{dtype}")
        else:
            binding = draft.binding(model)
            source = binding.source
            source.insert_after(binding.statement, f"{binding.name}.to(torch.{dtype})")
        source.prepare("import torch")
    for forward in one_for_each_line(each for each in program.survey.forwards if each.floats):
        _cast_around(draft, forward, "bfloat16" if dtype == "bfloat16" else "half")
    reason = "every weight is in 16 bits"
    reason += ", as is the optimizer's state, so small updates are rounded away" if program.trains else ""
    if dtype == "bfloat16" and not program.has_bfloat16:
        reason += f"; a {program.gpus.card.name} has no bfloat16 units, and only emulates them"
    return Applied(f"weights in {dtype}", differs(reason))


def _is_mixed(draft: Draft) -> bool:
    trainer = draft.program.trainer
    return bool(trainer and (trainer.values.get("bf16") or trainer.values.get("fp16")))


def _require_float32(draft: Draft) -> None:
    if (dtype := draft.program.models[0].dtype) != "float32":
        raise Inapplicable(f"The weights are in {dtype}, not float32.")


def _turn_on_own_autocast(draft: Draft) -> bool:
    """Turn on the steps' own `autocast(enabled=...)`, which would undo an outer one. Return whether there was any."""
    switches: dict[ast.expr, SourceFile] = {}
    for step in [find_step(draft, place) for place in backward_places(draft)]:
        if own := _enabled_arguments(step.passes, "autocast"):
            switches |= dict.fromkeys([*own, *_enabled_arguments([step.source.tree], "GradScaler")], step.source)
    for switch, source in switches.items():
        source.replace(switch, "True")
    return bool(switches)


def _enabled_arguments(nodes: Sequence[ast.AST], name: str) -> list[ast.expr]:
    keywords = (keyword for node in nodes for call in calls_in(node, name) for keyword in call.keywords)
    return [each.value for each in keywords if each.arg == "enabled" and not isinstance(each.value, ast.Constant)]


def _split_backward(step: Step) -> None:
    """Split `loss(model(x)).backward()` into two statements, since autocast is for the forward pass alone."""
    if step.first < step.last:
        return
    source, statement = step.source, step.passes[0]
    if not isinstance(statement, ast.Expr) or statement.value is not step.backward or step.backward.args:
        raise Inapplicable("The forward and backward passes are one statement, which has to be split by hand.")
    name = source.unused_name("loss")
    source.surround(step.loss, f"{name} = ", f"; {name}")


def _scale_gradients(draft: Draft, step: Step) -> None:
    """Add a GradScaler to the step, since float16 gradients underflow without one."""
    source, update = step.source, step.update()
    stepped = [place for each in draft.program.survey.optimizers for place in each.stepped[:1]]
    found = draft.call(stepped, "step")
    call = found[1] if found else None
    statement = next((each for each in update if isinstance(each, ast.Expr) and each.value is call), None)
    if len(stepped) != 1 or not call or not statement or not isinstance(call.func, ast.Attribute) or step.backward.args:
        raise Inapplicable("This GPU has no bfloat16, and float16 needs a GradScaler, which has to be added by hand.")
    scaler, optimizer = source.unused_name("scaler"), source.code(call.func.value)
    source.surround(step.loss, f"{scaler}.scale(", ")")
    if calls_in(update[0], "clip_grad_norm_", "clip_grad_value_"):
        source.insert_before(update[0], f"{scaler}.unscale_({optimizer})")
    source.replace(call, f"{scaler}.step({optimizer})")
    source.insert_after(statement, f"{scaler}.update()")
    source.prepare(f"{scaler} = torch.cuda.amp.GradScaler()")


def _cast_around(draft: Draft, forward: Forward, method: str) -> None:
    """Cast a call's inputs to the weights' dtype, and its output back to float32 for the loss."""
    if not (found := model_call(draft, forward)):
        return
    source, call = found
    given = {str(at): each for at, each in enumerate(call.args)} | {str(each.arg): each.value for each in call.keywords}
    for argument in (given[name] for name in forward.floats if name in given):
        if not isinstance(argument, ast.Starred):
            source.replace(argument, f"{source.operand(argument)}.{method}()")
    if forward.returns_tensor:
        source.surround(call, "", ".float()")
    source.commit()
