"""What else would fit: settings that take less memory, and other GPUs.

Sizes only choose what is worth running. Nothing is said to fit unless it was run on the very GPUs that are named.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from memcases.cloud_instances import INSTANCES
from memcases.hardware import GPUS, LESS_COMMON, USUAL_NODE, GpuModel, GpuSpec, parse_gpus
from memcases.searches.advise.other_gpus import rooms
from memcases.searches.estimate.settings import AMPERE, Settings, can_split, half_precision
from memcases.searches.estimate.trials import Trials, Tried

# Without --gpu, the need is first measured on this, and GPUs are added until none has to be larger.
USUAL_GPU = GPUS["H100-80GB"]
_COUNTS = [1 << power for power in range(9)]
# After a GPU that didn't fit, the next to be tried has this many times its memory. More GPUs must save as much.
_LARGER = 1.1
_ADAMW = ("adamw", "adamw-foreach")
_RENTED = {parse_gpus(gpus).card.name for gpus in INSTANCES.values()}


def leaner_settings(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs on the same GPUs, each with one more change than the last, until one has room."""
    half = half_precision(base.gpus)
    # When each change applies. Those that keep the results come first.
    changes: list[tuple[Callable[[Settings], bool], dict[str, Any]]] = [
        (lambda now: now.checkpointing == "off", {"checkpointing": "on"}),
        (lambda now: now.attention == "eager", {"attention": "auto"}),
        (lambda now: now.parallel == "ddp", {"parallel": "fsdp"}),
        (lambda now: now.offload == "off", {"offload": "on"}),
        (lambda now: now.dtype == "float32" and (now.task != "train" or now.autocast == "bfloat16"), {"dtype": half}),
        (lambda now: now.task == "train" and now.optimizer in _ADAMW and not now.parallel, {"optimizer": "adamw-8bit"}),
        (lambda now: now.task == "train", {"task": "lora", "dtype": half}),
        (lambda now: now.task == "lora" and not trials.model.is_quantized, {"task": "qlora", "dtype": half}),
        (lambda now: now.task == "generate" and now.quantize in ("off", "8bit"), {"quantize": "4bit"}),
        (lambda now: now.kv_cache_dtype == "auto", {"kv_cache_dtype": "fp8"}),
        (lambda now: now.task == "serve" and now.quantize == "off", {"quantize": "fp8"}),
    ]
    last = base
    for applies, change in changes:
        if last.lacks_memory and applies(last.settings):
            yield (tried := trials.run(replace(asked, **change), base.gpus))
            # A change that the model doesn't support is left out of the later runs.
            if tried.need:
                asked, last = replace(asked, **change), tried


def smallest_setups(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs on the smallest GPUs that may do, in rising counts, until they fit none larger than USUAL_GPU."""
    most_room, smallest = max(rooms(base.gpus).values()), math.inf
    for sample in _on_more_gpus(trials, asked, base, most_room):
        # More GPUs are worth listing only if they are smaller.
        tried = list(_smallest_gpus(trials, asked, sample, below=smallest))
        yield from tried
        smallest = min([smallest, *(each.gpus.card.total for each in tried if each.fits)])
        if smallest <= USUAL_GPU.total:
            return


def other_gpus(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs for a job that doesn't fit: on as many larger GPUs, and then on more of the same."""
    yield from _smallest_gpus(trials, asked, base, above=base.gpus.card.total)
    for tried in _on_more_gpus(trials, asked, base, base.attempt.usable):
        if tried is not base:
            yield tried
        if tried.fits:
            return


def _on_more_gpus(trials: Trials, asked: Settings, base: Tried, room: int) -> Iterator[Tried]:
    """Yield `base`, and then runs on more of its GPUs, for as long as that saves memory."""
    yield (last := base)
    if trials.model.is_pipeline or asked.parallel == "ddp":
        return
    for count in _COUNTS:
        # At best, all of the need is shared out. Generation is one process, and so stays on one node.
        is_worth_a_run = count > last.gpus.count and last.size * last.gpus.count / count <= room
        is_even = asked.task != "serve" or can_split(trials.model, count)
        if is_worth_a_run and is_even and (asked.trains or count <= USUAL_NODE):
            yield (tried := trials.run(asked, replace(base.gpus, count=count)))
            if not (tried.fits or tried.lacks_memory) or tried.size * _LARGER > last.size:
                return
            last = tried


def _smallest_gpus(
    trials: Trials, asked: Settings, sample: Tried, above: float = 0, below: float = math.inf
) -> Iterator[Tried]:
    """Yield runs on as many GPUs as `sample` had: up to the smallest that fits, and the smallest that clouds rent."""
    if not (sample.fits or sample.lacks_memory):
        return
    room, needs_cloud = rooms(sample.gpus), False
    # NCCL's buffers, for one, take as much of any GPU.
    outside = sample.gpus.card.total - sample.gpus.context - sample.attempt.usable
    for gpu in sorted(filter(_is_candidate, GPUS.values()), key=lambda gpu: room[gpu.name]):
        if gpu.total >= below:
            return
        is_known = gpu == sample.gpus.card
        is_too_small = gpu.total <= above or room[gpu.name] - outside < sample.size
        if (is_too_small and not (is_known and sample.fits)) or (needs_cloud and gpu.name not in _RENTED):
            continue
        yield (tried := sample if is_known else trials.run(asked, GpuSpec(gpu, sample.gpus.count)))
        if tried.lacks_memory:
            above = gpu.total * _LARGER
        elif tried.fits and gpu.name not in _RENTED:
            needs_cloud = True
        else:
            return


def _is_candidate(gpu: GpuModel) -> bool:
    return gpu.capability >= AMPERE and gpu.name not in LESS_COMMON
