"""What else would fit: settings that take less memory, and other GPUs.

Sizes only choose what is worth running. Nothing is said to fit unless it was run on the very GPUs that are named.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from memcases.cloud_instances import INSTANCES
from memcases.hardware import GPUS, LESS_COMMON, USUAL_NODE, GpuModel, GpuSpec, parse_gpus
from memcases.searches.advise.other_gpus import rooms
from memcases.searches.estimate.settings import AMPERE, Settings
from memcases.searches.estimate.trials import Trials, Tried

# Without --gpu, the need is first measured on this, and GPUs are added until none has to be larger.
USUAL_GPU = GPUS["H100-80GB"]
_COUNTS = [1 << power for power in range(9)]
# After a GPU that didn't fit, the next to be tried has this many times its memory. So has one that is worth listing.
_LARGER = 1.1
_RENTED = {parse_gpus(gpus).card.name for gpus in INSTANCES.values()}


def leaner_settings(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs on the same GPUs, each with one more change than the last, until one fits."""
    last = base
    while not last.attempt.fits and (change := _next_change(last.settings, base.gpus, trials.model.is_quantized)):
        asked = replace(asked, **change)
        yield (last := trials.run(asked, base.gpus))


def _next_change(now: Settings, gpus: GpuSpec, is_quantized: bool) -> dict[str, Any] | None:
    """Return the next way to save memory. Those that keep the results come first."""
    half = "bfloat16" if gpus.card.capability >= AMPERE else "float16"
    changes: list[tuple[bool, dict[str, Any]]] = [
        (now.checkpointing == "off", {"checkpointing": "on"}),
        (now.attention == "eager", {"attention": "auto"}),
        (now.parallel == "ddp", {"parallel": "fsdp"}),
        (now.offload == "off", {"offload": "on"}),
        (now.dtype == "float32" and (now.task != "train" or now.autocast == "bfloat16"), {"dtype": half}),
        (
            now.task == "train" and now.optimizer in ("adamw", "adamw-foreach") and not now.parallel,
            {"optimizer": "adamw-8bit"},
        ),
        (now.task == "train", {"task": "lora"}),
        (now.task == "lora" and not is_quantized, {"task": "qlora"}),
        (now.quantize in ("off", "8bit"), {"quantize": "4bit"}),
    ]
    return next((change for applies, change in changes if applies), None)


def smallest_setups(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs on the smallest GPUs that may do, in rising counts, until they fit none larger than USUAL_GPU."""
    most_room = max(rooms(base.gpus).values())
    for sample in _on_more_gpus(trials, asked, base, most_room):
        tried = list(_smallest_gpus(trials, asked, sample))
        yield from tried
        if any(each.attempt.fits and each.gpus.card.total <= USUAL_GPU.total for each in tried):
            return


def other_gpus(trials: Trials, asked: Settings, base: Tried) -> Iterator[Tried]:
    """Yield runs for a job that doesn't fit: on as many larger GPUs, and then on more of the same."""
    yield from _smallest_gpus(trials, asked, base, above=base.gpus.card.total)
    for tried in _on_more_gpus(trials, asked, base, base.attempt.usable):
        if tried is not base:
            yield tried
        if tried.attempt.fits:
            return


def _on_more_gpus(trials: Trials, asked: Settings, base: Tried, room: int) -> Iterator[Tried]:
    """Yield `base`, and then runs on more of its GPUs, for as long as that saves memory."""
    yield (last := base)
    if trials.model.is_pipeline or asked.parallel == "ddp":
        return
    for count in _COUNTS:
        # At best, all of the need is shared out. Generation is one process, and so stays on one node.
        is_worth_a_run = count > last.gpus.count and last.attempt.peak * last.gpus.count / count <= room
        if is_worth_a_run and (asked.trains or count <= USUAL_NODE):
            yield (tried := trials.run(asked, replace(base.gpus, count=count)))
            if not tried.need or (tried.need * _LARGER > last.attempt.peak):
                return
            last = tried


def _smallest_gpus(trials: Trials, asked: Settings, sample: Tried, above: float = 0) -> Iterator[Tried]:
    """Yield runs on as many GPUs as `sample` had: up to the smallest that fits, and the smallest that clouds rent."""
    if not sample.need or sample.attempt.verdict_with_room != "fits":
        return
    room, needs_cloud = rooms(sample.gpus), False
    # NCCL's buffers, for one, take as much of any GPU.
    outside = sample.gpus.card.total - sample.gpus.context - sample.attempt.usable
    for gpu in sorted(filter(_is_candidate, GPUS.values()), key=lambda gpu: room[gpu.name]):
        if gpu.total <= above or room[gpu.name] - outside < sample.need or (needs_cloud and gpu.name not in _RENTED):
            continue
        is_known = gpu == sample.gpus.card
        yield (tried := sample if is_known else trials.run(asked, GpuSpec(gpu, sample.gpus.count)))
        if not tried.need or (tried.attempt.fits and gpu.name in _RENTED):
            return
        needs_cloud |= tried.attempt.fits
        above = above if tried.attempt.fits else gpu.total * _LARGER


def _is_candidate(gpu: GpuModel) -> bool:
    return gpu.capability >= AMPERE and gpu.name not in LESS_COMMON
