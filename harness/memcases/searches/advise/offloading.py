"""The fixes that keep tensors in the host's memory: a language model's activations, or a pipeline's idle weights."""

from __future__ import annotations

import psutil

from memcases.protocol import roles
from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import SAME, depends
from memcases.searches.advise.loading import remove_moves
from memcases.searches.advise.loops import backward_places, find_step, forward_path
from memcases.searches.advise.source_edits import Inapplicable
from memcases.sizes import format_size

_ON_THE_HOST = "with torch.autograd.graph.save_on_cpu():"


def offload_activations(draft: Draft, level: int) -> Applied:
    program = draft.program
    program.pretrained_model()
    program.require_training()
    if any(program.settings.get(name) for name in ("use_unsloth_gc", "activation_offloading")):
        raise Inapplicable("The program offloads its activations already.")
    size, verdict = program.held.get(roles.ACTIVATIONS, 0), SAME
    if draft.set_first(use_unsloth_gc=True, activation_offloading=True):
        verdict = depends("the library's own code moves them, and wasn't watched")
    else:
        # torch's context copies whatever the backward pass needs, the weights too.
        size += program.held.get(roles.PARAMETERS, 0)
        _save_on_cpu(draft)
    # The trial really fills the host's memory, and a pinned block can be twice the size of its tensor.
    if 2 * size * max(program.ranks, 1) > psutil.virtual_memory().available:
        raise Inapplicable(f"Trying it would copy up to {format_size(size)} to the host, too much for this machine.")
    draft.offloads = True
    return Applied("activation offloading", verdict)


def _save_on_cpu(draft: Draft) -> None:
    for place in backward_places(draft):
        source = draft.source(place.file)
        if draft.program.trainer:
            source.separate(place.line)
            source.wrap([forward_path(source, place.line)[-1].statement], _ON_THE_HOST)
        else:
            source.wrap(find_step(draft, place).passes, _ON_THE_HOST)
        source.prepare("import torch")
    if not draft.rewrites():
        raise Inapplicable("The training loop is a library's, and has no setting for it.")


def offload_pipeline(kind: str, draft: Draft, level: int) -> Applied:
    """Keep a pipeline's weights on the host, and fetch each `model` or, if `sequential`, each layer as it is called."""
    pipeline = draft.program.pipeline
    if pipeline.is_offloaded:
        raise Inapplicable("The pipeline is offloaded already.")
    binding = draft.binding(pipeline.model)
    if not (loading := draft.call(pipeline.model.made, "from_pretrained")):
        raise Inapplicable("No line of yours calls the pipeline's from_pretrained.")
    remove_moves(*loading, [binding.name])
    binding.source.insert_after(binding.statement, f"{binding.name}.enable_{kind}_cpu_offload()")
    draft.require("accelerate")
    draft.offloads = True
    return Applied(f"{kind} CPU offload", SAME)
