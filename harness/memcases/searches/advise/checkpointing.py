"""The fix that adds gradient checkpointing: blocks keep only their inputs, and run again in the backward pass.

A transformers model uses its own switch. In another model, each of the repeated blocks (`Model.stacks`) is wrapped in
`checkpoint`, or else its longest nn.Sequential (`Model.chain`, of `links` modules) in `checkpoint_sequential`.
"""

from __future__ import annotations

import ast
import math
import re

from memcases.protocol.trials import Model
from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import Equivalence, Evidence, worst
from memcases.searches.advise.source_edits import Inapplicable, SourceFile

# The version of transformers from which gradient_checkpointing_enable takes options.
_CHECKPOINTING_TAKES_OPTIONS = [4, 35]


def checkpointing(draft: Draft, level: int) -> Applied:
    program = draft.program
    program.require_training()
    if program.survey.recomputes or (program.trainer and program.trainer.values.get("gradient_checkpointing")):
        raise Inapplicable("The program uses gradient checkpointing already.")
    models = [each for each in program.models if each.can_checkpoint or each.stacks or each.links > 3]
    if not models:
        raise Inapplicable("The model has no list of like blocks, nor a long nn.Sequential, to recompute.")
    for model in models:
        if program.trainer and model.can_checkpoint and model.pretrained == "":
            draft.trainer["gradient_checkpointing"] = True
            continue
        binding = draft.binding(model)
        source, name = binding.source, binding.name
        if model.can_checkpoint and program.survey.transformers >= _CHECKPOINTING_TAKES_OPTIONS:
            # The reentrant kind skips the backward pass of blocks whose inputs are frozen, as under LoRA.
            options = 'gradient_checkpointing_kwargs={"use_reentrant": False}'
            source.insert_after(binding.statement, f"{name}{model.pretrained}.gradient_checkpointing_enable({options})")
        elif model.can_checkpoint:
            source.insert_after(binding.statement, f"{name}{model.pretrained}.gradient_checkpointing_enable()")
        elif model.stacks:
            block, lists = source.unused_name("block", "layer", "each_block"), [name + stack for stack in model.stacks]
            blocks = lists[0] if len(lists) == 1 else f"({', '.join(f'*{each}' for each in lists)})"
            change = f"    {block}.forward = partial(checkpoint, {block}.forward, use_reentrant=False)"
            _insert_checkpointing(source, binding.statement, "checkpoint", f"for {block} in {blocks}:", change)
        else:
            chain, segments = f"{name}{model.chain}", _segments(model)
            change = f"{chain}.forward = partial(checkpoint_sequential, {chain}, {segments}, use_reentrant=False)"
            _insert_checkpointing(source, binding.statement, "checkpoint_sequential", change)
        source.commit()
    return Applied("gradient checkpointing", worst(*(_judge(model, program.evidence()) for model in models)))


def _segments(model: Model) -> int:
    return round(math.sqrt(model.links))


def _judge(model: Model, evidence: Evidence) -> Equivalence:
    """Return what recomputing the model's blocks does to the results."""

    def members(path: str) -> list[str]:
        """Return the paths of the modules of a list that the audit watched."""
        return [each for each in evidence.audit.watched if re.fullmatch(rf"{re.escape(path)}(\[\d+]|\.\w+)", each)]

    if model.can_checkpoint:
        # transformers chooses the blocks, so the whole model has to be free of side effects.
        return evidence.on_recomputing([""], [each for stack in model.stacks for each in members(stack)])
    if model.stacks:
        blocks = [each for stack in model.stacks for each in members(stack) or [f"{stack}[0]"]]
        return evidence.on_recomputing(blocks, blocks)
    chain = model.chain or ""
    links = members(chain) or [f"{chain}[0]"]
    firsts = [f"{chain}[{index}]" for index in range(0, model.links, model.links // _segments(model))]
    # Where the links have names and not numbers, any of them may start a segment.
    starts = firsts if set(firsts) <= set(links) else links
    return evidence.on_recomputing(links, starts)


def _insert_checkpointing(source: SourceFile, after: ast.stmt, function: str, *lines: str) -> None:
    """Insert the lines and their imports. A name in use, as `checkpoint` often is, is written with its module."""
    imports = [("functools", "partial"), ("torch.utils.checkpoint", function)]
    statements = []
    for module, name in imports:
        if source.unused_name(name) == name:
            statements.append(f"from {module} import {name}")
        else:
            statements.append(f"import {module}")
            lines = tuple(re.sub(rf"(?<=[ (]){name}(?=[(,])", f"{module}.{name}", line) for line in lines)
    source.insert_after(after, *lines)
    source.prepare(*statements)
