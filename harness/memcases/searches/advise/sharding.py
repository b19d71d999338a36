"""The fix that divides the model among GPUs: FSDP for training, and `device_map="auto"` for inference."""

from __future__ import annotations

import ast

from memcases.hardware import MOST_IN_A_NODE
from memcases.protocol.trials import Model
from memcases.searches.advise.drafts import Applied, Draft, Program
from memcases.searches.advise.evidence import SAME, depends, differs
from memcases.searches.advise.loading import remove_moves
from memcases.searches.advise.source_edits import Inapplicable, calls_in

_MOST_RANKS = 64
_FSDP_IMPORTS = (
    "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP",
    "from torch.distributed.fsdp.wrap import ModuleWrapPolicy",
)
_START = ('torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))', 'torch.distributed.init_process_group("nccl")')
_SEE_FIT = "`memcases fit --fewest-cards` finds how many it needs."


def shards_now(program: Program) -> int:
    """Return the number of GPUs that the weights are divided among already."""
    is_divided = any(model.is_sharded or model.is_spread for model in program.survey.models)
    return program.ranks or program.gpus.count if is_divided else 1


def gpu_counts(program: Program) -> list[int]:
    """Return the numbers of GPUs to try, each twice the one before."""
    counts = ((program.ranks or program.gpus.count) << doublings for doublings in range(7))
    most = max(_MOST_RANKS, 4 * program.ranks) if program.trains and not program.models[0].is_spread else MOST_IN_A_NODE
    if found := [count for count in counts if shards_now(program) < count <= most]:
        return found
    raise Inapplicable(f"The model is spread over {program.gpus.count} GPUs, and a node has no more.")


def more_gpus(draft: Draft, count: int) -> Applied:
    program, model = draft.program, draft.program.models[0]
    draft.gpus = count
    if model.is_spread or not (program.trains or program.ranks):
        if not model.is_spread:
            _add_device_map(draft, model)
        return Applied(f"spread over {count} GPUs", SAME)
    if not model.is_sharded:
        program.require_training()
        if program.is_notebook:
            raise Inapplicable("A notebook can't be started on several ranks. Export it as a script.")
        draft.start_ranks = not program.ranks
        _add_fsdp(draft, model)
    title = f"sharded over {count} GPUs"
    if count == program.ranks:
        whole = "code that reads whole weights or gradients, as clip_grad_norm_ and an EMA do, then sees one shard"
        return Applied(title, depends(whole))
    reason = f"each GPU takes a batch of its own, so a step sees {count // (program.ranks or 1)} times as many samples"
    by_hand = draft.start_ranks and not (program.trainer or program.survey.lightning)
    return Applied(title, differs(reason + (", once a DistributedSampler deals the data out" if by_hand else "")))


def _add_device_map(draft: Draft, model: Model) -> None:
    loading = draft.call(model.made, "from_pretrained") if model.pretrained == "" else None
    if not loading:
        raise Inapplicable("Only a model from transformers' from_pretrained is spread over GPUs for inference.")
    source, call = loading
    source.set_keyword(call, "device_map", '"auto"')
    remove_moves(source, call, model.names)


def _add_fsdp(draft: Draft, model: Model) -> None:
    program = draft.program
    if program.trainer:
        if program.trainer.values.get("deepspeed"):
            raise Inapplicable(f"The program uses DeepSpeed. {_SEE_FIT}")
        draft.trainer["fsdp"] = "full_shard auto_wrap"
        return
    if program.survey.lightning:
        raise Inapplicable(f'Give Lightning strategy="fsdp" with a wrapping policy. Then {_SEE_FIT}')
    if len(program.models) > 1:
        raise Inapplicable("Several models are trained, so FSDP has to be added by hand.")
    paths = [f"{stack}[0]" for stack in model.stacks]
    paths = paths or ([] if model.chain is None else [f"{model.chain}[{model.largest_link}]"])
    if not paths:
        raise Inapplicable("The model has no list of blocks for FSDP to gather one at a time.")

    def wrapped(name: str) -> str:
        kinds = ", ".join(f"type({name}{path.removeprefix('.module') if program.ranks else path})" for path in paths)
        placing = "device_id=torch.cuda.current_device(), use_orig_params=True"
        return f"FSDP({name}, auto_wrap_policy=ModuleWrapPolicy({{{kinds}}}), {placing})"

    if program.ranks:
        found = draft.call(model.made[:1], "DistributedDataParallel", "DDP")
        if not found or not found[1].args or not isinstance(found[1].args[0], ast.Name):
            raise Inapplicable(f"There is no `DistributedDataParallel(model)` to replace. With FSDP, {_SEE_FIT}")
        source, call = found
        source.replace(call, wrapped(source.code(call.args[0])))
        source.prepare("import torch", *_FSDP_IMPORTS)
        return
    if calls_in(draft.source(model.made[-1].file).tree, "init_process_group"):
        raise Inapplicable("The program starts its own process group under torchrun. Ask again with --ranks 2.")
    binding = draft.binding(model)
    binding.source.insert_after(binding.statement, f"{binding.name} = {wrapped(binding.name)}")
    binding.source.prepare("import torch", *_FSDP_IMPORTS)
    draft.source(model.made[-1].file).prepare("import os", "import torch", *_START)
