"""The fix that uses a smaller batch, with gradients accumulated so that each optimizer step still sees all of it.

`smaller_batch` changes the settings of a transformers or Lightning Trainer, and leaves the user's own training loop to
`accumulation.py`. For inference, it shrinks the DataLoader's batch or splits the model's input.
"""

from __future__ import annotations

import ast
import math

from memcases.protocol.trials import Forward
from memcases.searches.advise.accumulation import AUDIT, NOT_FOUND, accumulate, audit_passes, batch_size, shrink_loaders
from memcases.searches.advise.drafts import Applied, Draft, Program
from memcases.searches.advise.evidence import depends, worst
from memcases.searches.advise.loops import model_call, one_for_each_line
from memcases.searches.advise.source_edits import Inapplicable, SourceFile

# Each part needs a pass of its own, so a trial run takes up to this many times as long.
_MOST_PARTS = 64
_IN_A_LIBRARY = depends(
    "the loop is a library's, so its loss wasn't followed: it has to be a mean of terms that each see one sample, "
    "with as many tokens in each part, and dropout draws other masks"
)
_BY_BATCH = depends(
    "the loader gives more and smaller batches, which changes whatever is counted or averaged by the batch"
)


def batch_parts(program: Program) -> list[int]:
    """Return the numbers of parts to try: those that divide the batch evenly, if any does."""
    batch = batch_size(program)
    if batch == 1:
        raise Inapplicable("The batch is 1 already.")
    return [parts for parts in range(2, min(batch, _MOST_PARTS) + 1) if batch % parts == 0] or [min(batch, 8)]


def smaller_batch(draft: Draft, parts: int) -> Applied:
    program, batch = draft.program, batch_size(draft.program)
    size = math.ceil(batch / parts)
    if program.trainer:
        values = program.trainer.values
        if program.trains:
            draft.trainer["per_device_train_batch_size"] = size
            draft.trainer["gradient_accumulation_steps"] = values["gradient_accumulation_steps"] * parts
        if any(not each.trained for each in program.survey.forwards) and values["per_device_eval_batch_size"] > size:
            draft.trainer["per_device_eval_batch_size"] = size
        verdict = worst(_IN_A_LIBRARY, program.evidence().on_state()) if program.trains else _BY_BATCH
    elif program.trains and program.survey.lightning:
        _accumulate_in_lightning(draft, size, parts)
        verdict = worst(_IN_A_LIBRARY, program.evidence().on_state())
    elif program.trains:
        verdict = accumulate(draft, size, parts)
    elif shrink_loaders(draft, size):
        verdict = worst(_BY_BATCH, program.evidence().on_state())
    else:
        for forward in _largest_calls(program):
            _split_call(draft, forward, parts)
        verdict = program.evidence().on_splitting()
    title = f"batch {size}, accumulated {parts} times" if program.trains else f"batch {size}, not {batch}"
    return Applied(title, verdict)


def audit_draft(program: Program) -> Draft:
    """Return the draft for the audit run, which hands the batch to the audit if the batch is found."""
    draft = Draft(program)
    try:
        if program.trains:
            audit_passes(draft)
        for forward in () if program.trains else _largest_calls(program):
            source, call = _call_to_split(draft, forward)
            source.replace(call, f"{AUDIT}.call({source.code(call.func)}, {source.code(call.args[0])})")
        draft.commit()
    except Inapplicable:
        return Draft(program)
    return draft


def _accumulate_in_lightning(draft: Draft, size: int, parts: int) -> None:
    trainer = draft.call(draft.program.survey.lightning, "Trainer")
    if not trainer or not shrink_loaders(draft, size):
        raise Inapplicable(NOT_FOUND)
    source, call = trainer
    given = [source.operand(each.value) for each in call.keywords if each.arg == "accumulate_grad_batches"]
    source.set_keyword(call, "accumulate_grad_batches", " * ".join([*given, str(parts)]))


def _largest_calls(program: Program) -> list[Forward]:
    largest = max(each.batch for each in program.forwards)
    return one_for_each_line(each for each in program.forwards if each.batch == largest)


def _call_to_split(draft: Draft, forward: Forward) -> tuple[SourceFile, ast.Call]:
    found = model_call(draft, forward)
    if not found or not forward.returns_tensor or draft.program.models[0].is_sequence_first:
        raise Inapplicable(NOT_FOUND)
    call = found[1]
    if len(call.args) != 1 or call.keywords or isinstance(call.args[0], ast.Starred):
        raise Inapplicable(NOT_FOUND)
    return found


def _split_call(draft: Draft, forward: Forward, parts: int) -> None:
    """Rewrite an inference call `model(x)` to run on each chunk of `x` and concatenate the outputs."""
    source, call = _call_to_split(draft, forward)
    part, chunks = source.unused_name("part"), f"{source.operand(call.args[0])}.chunk({parts})"
    source.replace(call, f"torch.cat([{source.code(call.func)}({part}) for {part} in {chunks}])")
    source.prepare("import torch")
    draft.gathers = True
