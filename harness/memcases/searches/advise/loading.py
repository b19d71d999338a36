"""The fixes that change how a model of transformers' is loaded: Liger's loss, LoRA, and weights in 4 or 8 bits.

Each uses the program's own setting where it has one, as TRL's scripts and LLaMA-Factory do, and else edits its code.
"""

from __future__ import annotations

import ast
import re

from memcases.protocol.trials import Model
from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import depends, differs, worst
from memcases.searches.advise.source_edits import Inapplicable, SourceFile, calls_in

# The first versions with the Trainer's `use_liger_kernel`, and with `BitsAndBytesConfig(load_in_4bit=True)`.
_LIGER_FROM, _QUANTIZES_FROM = [4, 45], [4, 30]
_RANK = 16


def fused_loss(draft: Draft, level: int) -> Applied:
    program, model = draft.program, draft.program.pretrained_model()
    program.require_training()
    if not model.generates:
        raise Inapplicable(f"The {model.kind} has no loss over a vocabulary.")
    if model.has_liger:
        raise Inapplicable("The model has Liger's kernels already.")
    if program.survey.transformers < _LIGER_FROM:
        raise Inapplicable("Liger needs transformers 4.45 or later.")
    if not draft.set_first(enable_liger_kernel=True, use_liger_kernel=True):
        found = draft.call(model.loaded, "from_pretrained", "from_config", model.architecture)
        if not found:
            raise Inapplicable("No line of yours makes the model, and the program has no setting for Liger.")
        source, call = found
        source.separate(line := source.original_line(call.lineno))
        apply = f"apply_liger_kernel_to_{model.model_type}"
        source.insert_before(source.path(line)[-1].statement, f"{apply}()")
        source.prepare(f"from liger_kernel.transformers import {apply}")
    draft.require("liger-kernel")
    reason = "Liger replaces the loss, the norms and the MLPs with kernels of its own, and returns no training logits"
    return Applied("Liger's fused loss", depends(reason))


def lora(draft: Draft, level: int) -> Applied:
    program, model = draft.program, draft.program.pretrained_model()
    program.require_training()
    if model.has_adapters:
        raise Inapplicable("The model has adapters already.")
    if not draft.set_first(finetuning_type="lora", use_peft=True):
        config = f'LoraConfig(r={_RANK}, target_modules="all-linear")'
        if found := draft.call(model.loaded, "SFTTrainer", "DPOTrainer"):
            found[0].set_keyword(found[1], "peft_config", config)
            found[0].prepare("from peft import LoraConfig")
        else:
            binding = draft.binding(model)
            # Reentrant checkpointing gives no gradients to a block whose input needs none.
            lines = [f"{binding.name}.enable_input_require_grads()"] if program.survey.recomputes else []
            lines.append(f"{binding.name} = get_peft_model({binding.name}, {config})")
            binding.source.insert_after(binding.statement, *lines)
            binding.source.prepare("from peft import LoraConfig, get_peft_model")
    draft.require("peft")
    draft.freezes = True
    return Applied("LoRA", differs("the weights are frozen, and only adapters are trained"))


def quantized(bits: int, draft: Draft, level: int) -> Applied:
    """Load the weights in 4 or 8 bits. They can't be trained then, so a model without adapters gets them."""
    program, model = draft.program, draft.program.pretrained_model()
    if model.is_quantized:
        raise Inapplicable("The model is quantized already.")
    if model.is_sharded or program.survey.transformers < _QUANTIZES_FROM:
        raise Inapplicable("It is tried only on transformers 4.30 or later, and on a model that isn't sharded.")
    if not draft.set_first(**{"quantization_bit": bits, f"load_in_{bits}bit": True}):
        _quantize_in_code(draft, model, bits)
    draft.require("bitsandbytes", "accelerate")
    title, verdict = f"{bits}-bit loading", differs(f"the weights are rounded to {bits} bits")
    if not program.trains or model.has_adapters:
        return Applied(title, verdict)
    draft.commit()
    return Applied(f"LoRA with {title}", worst(lora(draft, level).verdict, verdict))


def _quantize_in_code(draft: Draft, model: Model, bits: int) -> None:
    dtype = "bfloat16" if draft.program.has_bfloat16 else "float16"
    dtype = model.dtype if model.dtype in ("bfloat16", "float16") else dtype
    nf4 = f', bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{dtype}"' if bits == 4 else ""
    config = f"BitsAndBytesConfig(load_in_{bits}bit=True{nf4})"
    if found := draft.call(model.loaded, "from_pretrained"):
        source, call = found
        source.set_keyword(call, "quantization_config", config)
        remove_moves(source, call, model.names)
    elif (found := draft.call(model.loaded, "SFTTrainer")) and (settings := calls_in(found[0].tree, "SFTConfig")):
        source = found[0]
        given = next((each.value for each in settings[0].keywords if each.arg == "model_init_kwargs"), None)
        others = f"{source.code(given)}, " if given else ""
        source.set_keyword(settings[0], "model_init_kwargs", f"dict({others}quantization_config={config})")
    else:
        raise Inapplicable("No line of yours calls from_pretrained, and the program has no setting for it.")
    source.prepare("from transformers import BitsAndBytesConfig")


def remove_moves(source: SourceFile, loading: ast.Call, names: list[str]) -> None:
    """Take out each `.cuda()` or `.to(device)` of a model that is now placed in another way."""
    for move in calls_in(source.tree, "cuda", "to"):
        moved = move.func.value if isinstance(move.func, ast.Attribute) else move
        is_model = any(each is loading for each in ast.walk(moved)) or source.code(moved) in names
        if is_model and re.search("cuda|device", source.code(move).removeprefix(source.code(moved)), re.IGNORECASE):
            source.cut_down(move, moved)
