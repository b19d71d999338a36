"""`FIXES`, the table of the fixes that `advise` tries, and the small ones for the optimizer and the allocator.

A fix is a function that edits a `Draft` and says what it `Applied`. Flags and stored results call it a remedy.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from memcases.allocator.torch_versions import OPTIONS
from memcases.errors import unknown
from memcases.protocol import roles
from memcases.protocol.trials import OptimizerInfo
from memcases.searches.advise.attention import fused_attention
from memcases.searches.advise.batches import batch_parts, smaller_batch
from memcases.searches.advise.checkpointing import checkpointing
from memcases.searches.advise.drafts import Applied, Draft, Program
from memcases.searches.advise.evidence import SAME, Equivalence, depends, differs, worst
from memcases.searches.advise.generation import chunked_prefill, quantized_cache, vae_tiling
from memcases.searches.advise.loading import fused_loss, lora, quantized
from memcases.searches.advise.no_grad import no_grad
from memcases.searches.advise.offloading import offload_activations, offload_pipeline
from memcases.searches.advise.precision import autocast, half_weights
from memcases.searches.advise.sharding import gpu_counts, more_gpus, shards_now
from memcases.searches.advise.source_edits import Inapplicable, SourceFile

# bitsandbytes has an 8-bit form of each of these torch optimizers, named with the suffix "8bit".
_IN_8_BITS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad")
_TORCH_ONLY_KEYWORDS = ("fused", "foreach", "capturable", "maximize", "differentiable")


@dataclass(frozen=True)
class Fix:
    """One way to reduce a program's memory.

    `make` edits the draft, or raises Inapplicable. A combination has at most one fix of each `group`. A fix that comes
    in several strengths has `levels`: the factors by which it can divide the memory in the categories (roles)
    `divides`. `level_now` is the level that the program has already. A fix with a higher `reluctance` joins a
    combination later. One that `needs` a library isn't mentioned for a program without it, unless it is asked for.
    """

    name: str
    title: str
    make: Callable[[Draft, int], Applied]
    group: str = ""
    levels: Callable[[Program], list[int]] = lambda program: [1]
    level_now: Callable[[Program], int] = lambda program: 1
    divides: tuple[str, ...] = ()
    reluctance: int = 0
    needs: str = ""


def _optimizers(draft: Draft) -> list[OptimizerInfo]:
    if not (found := draft.program.survey.optimizers):
        raise Inapplicable("No optimizer takes a step.")
    return found


def _construction(draft: Draft, optimizer: OptimizerInfo) -> tuple[SourceFile, ast.Call]:
    if found := draft.call(optimizer.made[:1], optimizer.kind):
        return found
    raise Inapplicable(f"No line of yours calls {optimizer.kind}(...), so there is none to change.")


def _trainers_optimizer(draft: Draft) -> str | None:
    """Return the Trainer's name for its optimizer, or None if there is no Trainer or the user made the optimizer."""
    trainer, optimizer = draft.program.trainer, _optimizers(draft)[0]
    return str(trainer.values.get("optim")) if trainer and not draft.call(optimizer.made[:1], optimizer.kind) else None


def _set_option(draft: Draft, option: str, value: bool) -> None:
    optimizers = _optimizers(draft)
    if all(each.options.get("fused") for each in optimizers):
        raise Inapplicable("The optimizer is fused already.")
    candidates = [each for each in optimizers if option in each.options and not each.options.get("fused")]
    if not candidates:
        raise Inapplicable(f"{optimizers[0].kind} has no `{option}` in this version.")
    if not (candidates := [each for each in candidates if each.options[option] is not value]):
        raise Inapplicable(f"The optimizer has {option}={value} already.")
    if named := _trainers_optimizer(draft):
        if (named, option) != ("adamw_torch", "fused"):
            raise Inapplicable(f"The Trainer has no such setting for {named}.")
        draft.trainer["optim"] = "adamw_torch_fused"
        return
    for source, call in dict.fromkeys(_construction(draft, each) for each in candidates):
        source.set_keyword(call, option, str(value))
        if value and any(each.arg == "foreach" for each in call.keywords):
            source.set_keyword(call, "foreach", "False")


def _judge_option(draft: Draft, option: str) -> Equivalence:
    """Return what `option` does to the results. Only torch's optimizers are known to keep their formula."""
    others = (each for each in _optimizers(draft) if option in each.options and each.library != "torch")
    return worst(*(depends(f"{each.kind} isn't torch's, so `{option}` may change its formula") for each in others))


def _fused_optimizer(draft: Draft, level: int) -> Applied:
    _set_option(draft, "fused", True)
    return Applied("fused optimizer", _judge_option(draft, "fused"))


def _single_tensor_optimizer(draft: Draft, level: int) -> Applied:
    _set_option(draft, "foreach", False)
    return Applied("optimizer without foreach", _judge_option(draft, "foreach"))


def _8_bit_optimizer(draft: Draft, level: int) -> Applied:
    optimizers = _optimizers(draft)
    candidates = [each for each in optimizers if each.library == "torch" and each.kind in _IN_8_BITS and each.has_state]
    if any(each.library == "bitsandbytes" for each in optimizers):
        raise Inapplicable("The optimizer is bitsandbytes' already.")
    if not candidates:
        why = "has no 8-bit form in bitsandbytes" if optimizers[0].has_state else "keeps no state to shrink"
        raise Inapplicable(f"This {optimizers[0].kind} {why}.")
    if named := _trainers_optimizer(draft):
        if not named.startswith("adamw"):
            raise Inapplicable(f"The Trainer has no such setting for {named}.")
        draft.trainer["optim"] = "adamw_bnb_8bit"
    for optimizer in () if named else candidates:
        source, call = _construction(draft, optimizer)
        keywords = [each for each in call.keywords if each.arg not in _TORCH_ONLY_KEYWORDS]
        kept = [*map(source.code, call.args), *map(source.code, keywords)]
        source.replace(call, f"bitsandbytes.optim.{optimizer.kind}8bit({', '.join(kept)})")
        source.prepare("import bitsandbytes")
    draft.require("bitsandbytes")
    return Applied("8-bit optimizer", differs("the optimizer's state is quantized to 8 bits"))


def _expandable_segments(draft: Draft, level: int) -> Applied:
    program, first = draft.program, OPTIONS["expandable_segments"]
    if tuple(program.survey.torch) < first:
        raise Inapplicable(f"They came with torch {first[0]}.{first[1]}.")
    settings = [each for each in program.survey.settings.replace(" ", "").split(",") if each]
    if "expandable_segments:True" in settings:
        raise Inapplicable("They are on already.")
    kept = [each for each in settings if not each.startswith("expandable_segments")]
    draft.environment["PYTORCH_CUDA_ALLOC_CONF"] = ",".join([*kept, "expandable_segments:True"])
    return Applied("expandable segments", SAME)


def _split_size(draft: Draft, level: int) -> Applied:
    survey = draft.program.survey
    if tuple(survey.torch) >= OPTIONS["expandable_segments"] or "max_split_size_mb" in survey.settings:
        raise Inapplicable("It is set already, or expandable segments do better.")
    draft.environment["PYTORCH_CUDA_ALLOC_CONF"] = f"{survey.settings},max_split_size_mb:{level}".lstrip(",")
    return Applied(f"max_split_size_mb:{level}", SAME)


_STATE = (roles.PARAMETERS, roles.GRADIENTS, roles.OPTIMIZER_STATE, roles.OTHER)

_of_transformers, _of_diffusers = partial(Fix, needs="transformers"), partial(Fix, needs="diffusers")

SHARDING = Fix("sharding", "more GPUs", more_gpus, "", gpu_counts, shards_now, _STATE, reluctance=6)
# This was the fix for fragmentation before expandable segments. It is tried only where fragmentation causes the OOM.
SPLIT_SIZE = Fix("max-split-size", "max_split_size_mb", _split_size, levels=lambda program: [512])
FIXES = (
    Fix("no-grad", "no_grad for inference", no_grad),
    Fix("smaller-batch", "a smaller batch", smaller_batch, levels=batch_parts, divides=(roles.ACTIVATIONS,)),
    Fix("gradient-checkpointing", "gradient checkpointing", checkpointing),
    Fix("fused-attention", "fused attention", fused_attention),
    Fix("fused-optimizer", "fused optimizer", _fused_optimizer, "optimizer"),
    Fix("non-foreach-optimizer", "optimizer without foreach", _single_tensor_optimizer, "optimizer"),
    _of_transformers("fused-loss", "Liger's fused loss", fused_loss),
    _of_transformers("chunked-prefill", "chunked prefill", chunked_prefill),
    _of_transformers("quantized-cache", "a quantized KV cache", quantized_cache),
    _of_transformers("activation-offloading", "activation offloading", offload_activations, reluctance=1),
    _of_transformers("lora", "LoRA", lora, "weights", reluctance=3),
    _of_transformers("8-bit-loading", "8-bit loading", partial(quantized, 8), "weights", reluctance=4),
    _of_transformers("4-bit-loading", "4-bit loading", partial(quantized, 4), "weights", reluctance=5),
    _of_diffusers("vae-tiling", "VAE tiling", vae_tiling),
    _of_diffusers("model-offload", "model CPU offload", partial(offload_pipeline, "model"), "offload", reluctance=1),
    _of_diffusers(
        "sequential-offload", "sequential CPU offload", partial(offload_pipeline, "sequential"), "offload", reluctance=3
    ),
    SHARDING,
    Fix("half-weights", "weights in 16 bits", half_weights, "precision", reluctance=2),
    Fix("autocast", "autocast", autocast, "precision"),
    Fix("8-bit-optimizer", "8-bit optimizer", _8_bit_optimizer, "optimizer"),
    Fix("expandable-segments", "expandable segments", _expandable_segments),
)
# Edits are made in this order. What is added after a statement goes before whatever was added there earlier, so FSDP
# is first in order to wrap last. The batch is last, since its loop must enclose the other fixes' edits to the step.
MAKING_ORDER = sorted((*FIXES, SPLIT_SIZE), key=lambda fix: (fix is not SHARDING, fix.name == "smaller-batch"))


def fixes_named(names: Sequence[str]) -> list[Fix]:
    """Return the fixes with these names."""
    known = [fix.name for fix in FIXES]
    for name in names:
        if name not in known:
            raise unknown("remedy", name, known)
    return [fix for fix in FIXES if fix.name in names]
