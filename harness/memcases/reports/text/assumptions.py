"""Choose the few assumptions of a run that could move its verdict.

An assumption is taken to matter unless it is known not to, so a new one is shown by default.
"""

from __future__ import annotations

import math

from memcases.analysis.verdict import fullest_gpu, judge
from memcases.protocol.job import BOUND
from memcases.protocol.variations import TRIED, WORST
from memcases.results.run import Run

MOST_SHOWN = 3
# Each of these is the first word of an assumption's name.
# Estimates of a little memory, which matter only to a job that is near the GPU's limit.
_SMALL = (
    *("context", "nccl-buffers", "kernels", "host-lead", "autotune", "padding", "triton", "compile", "cuda-graphs"),
    *("late-kernels", "multicast", "flashinfer", "vllm-weights"),
)
# The verdict rests on the upper end of these ranges, so they can't overturn "fits".
_UPPER_ENDS = ("peak-range", "torchscript", "cudnn-workspace", "cudnn-recurrent", BOUND)
# These are about the host, about what is reported, or about values as they are in any healthy run.
_NO_BEARING = (
    *("no-weights", "saved", "forked", "host-peaks", "heap", "dropped-pages", "deepspeed-host-optimiser"),
    *("gathered-state-dict", "partial-checkpoint", "nvml", "shared-card", "allocator", "steps", "small-install"),
    *("finite-number", "no-overflow", "solvable", "sync-batch-norm", "small-model", TRIED, WORST),
)


def could_move_verdict(run: Run) -> list[str]:
    """Return the statements of the assumptions that could move the verdict, the likeliest first."""
    # What CUDA and NCCL take is itself such an estimate, and the others are of about its size.
    is_close = bool(run.usable) and _margin(run) < run.gpu.total - run.usable[fullest_gpu(run)]
    ranked = []
    for name, statement in run.assumptions.items():
        kind, _, line = name.partition(" ")
        if kind in _NO_BEARING or kind.startswith(("attention-", "peak-gpu")):
            continue
        if (kind in _SMALL and not is_close) or (kind in _UPPER_ENDS and run.verdict == "fits"):
            continue
        # One that names a line of the program says more than one that every run has.
        ranked.append((kind != "context", kind in _SMALL, not line, statement))
    return [statement for *_, statement in sorted(ranked, key=lambda each: each[:3])]


def _margin(run: Run) -> float:
    """Return how many bytes more or less would change the verdict, or infinity if it doesn't turn on that."""
    if oom := judge(run).oom:
        return max(0, oom.allocated + oom.requested - oom.usable)
    return math.inf if run.headroom is None else run.headroom
