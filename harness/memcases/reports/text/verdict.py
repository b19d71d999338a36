"""A run's verdict in words. `verdict_line` is the whole of it, and `reason` what follows its colon."""

from __future__ import annotations

import re
from collections.abc import Sequence

from memcases.analysis.verdict import SLOWER, Judgment, fullest_gpu, is_cut_short, judge, leaks_of, on_gpu
from memcases.protocol.variations import WORST
from memcases.reports.text import leaks
from memcases.results.growth import GROWTH
from memcases.results.run import CAUGHT_OOM, Oom, Run, RunWarning, Serving
from memcases.sizes import format_size

VERDICTS = {"fits": "fits", "does-not-fit": "does not fit", "unknown": "unknown"}


def verdict_line(run: Run, settling_command: str = "") -> str:
    """Return the verdict on one line, or "" if the run has none.

    `settling_command` is the user's command with `settling_options` applied. Without it, the options are named.
    """
    if not run.verdict:
        return ""
    line = f"{_lead(run)}: {reason(run)}"
    if settling_command:
        return f"{line} To settle it, run: {settling_command}"
    return f"{line} {how_to_settle(settling_options(run))}".rstrip()


def how_to_settle(options: Sequence[str]) -> str:
    """Return a sentence that names these `settling_options`, or "" if there are none."""
    changes = [f"without {each[3:]}" if each.startswith("no ") else f"with {each}" for each in options]
    return f"To settle it, run it {' and '.join(changes)}." if changes else ""


def reason(run: Run) -> str:
    """Return why the run has its verdict: whole sentences on one line, of which the first may begin in lower case."""
    judgment = judge(run)
    if judgment.verdict is None:
        return ""
    if run.outcome in ("error", "timeout"):
        what = "failed" if run.outcome == "error" else "timed out"
        sentences = [f"the run {what}{_after_steps(run)}, so the job's peak wasn't seen: {_first_line(run.error)}"]
    elif judgment.verdict == "fits":
        sentences = [_peak(run), _work(run), cache_in_words(run.serving) if run.serving else "", *remarks(run)]
    elif judgment.verdict == "does-not-fit":
        sentences = [_failure(run, judgment), run.engine_failure.remedy if run.engine_failure else ""]
    else:
        seen = _failure(run, judgment) if judgment.oom else _peak_so_far(run)
        sentences = [*(_doubt(doubt, run) for doubt in judgment.doubts), seen[:1].upper() + seen[1:]]
    text = " ".join(" ".join(filter(None, [*sentences, run.assumptions.get(WORST)])).split())
    # A name such as CUDA or TorchScript keeps its capitals.
    return re.sub(r"^[A-Z](?=[a-z]*[ ,'])", lambda first: first[0].lower(), text)


def settling_options(run: Run) -> list[str]:
    """Return the options that would settle an unknown verdict, as `RunWarning.settled_by` gives them."""
    if run.verdict == "unknown" and run.outcome == "timeout":
        return ["no --timeout"]
    doubts = judge(run).doubts
    options = [doubt.settled_by for doubt in doubts if doubt.settled_by]
    # Only the rest of the job can show whether a leak matters.
    if run.work.ending not in ("endless", "long") and any(doubt.name == GROWTH for doubt in doubts):
        options.append("no --steps")
    return list(dict.fromkeys(options))


def gpus_in_words(run: Run) -> str:
    """Return the run's GPUs, as in "a virtual RTX 4090" or "8 virtual A100-80GB GPUs"."""
    name = run.gpu.card or "GPU"
    if run.gpu.kind == "virtual":
        name = re.sub(r"^([GR]TX)(?=\w)", r"\1 ", name)
        # The size is needed only where a model is sold in several.
        name = name if name.startswith(("A100-", "V100-")) else re.sub(r"-\d+GB$", "", name)
    return f"a {run.gpu.kind} {name}" if run.gpu.count == 1 else f"{run.gpu.count:,} {run.gpu.kind} {name} GPUs"


def cache_in_words(serving: Serving) -> str:
    if not serving.kv_cache:
        return "vLLM keeps no KV cache for this model."
    return (
        f"vLLM's KV cache holds {serving.kv_cache_tokens:,} tokens, or {serving.concurrency:,.2f} requests of the "
        "full length."
    )


def _lead(run: Run) -> str:
    gpus, steps = gpus_in_words(run), _steps(run)
    if run.verdict == "fits" and is_cut_short(run) and run.work.ending not in ("endless", "long"):
        return f"The first step fits on {gpus}" if steps == 1 else f"The first {steps:,} steps fit on {gpus}"
    return f"{VERDICTS[run.verdict or 'unknown'].capitalize()} on {gpus}"


def _steps(run: Run) -> int:
    return run.work.steps or max((process.steps for process in run.processes), default=0)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _after_steps(run: Run) -> str:
    return f" after {_counted(_steps(run), 'step')}" if _steps(run) else ""


def _first_line(error: str | None) -> str:
    line = (error or "no reason was given").strip().partition("\n")[0]
    return line if line.endswith((".", "?", "!")) else f"{line}."


def _shape(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def _peak(run: Run) -> str:
    gpu = fullest_gpu(run)
    where = f" on GPU {gpu}" if run.gpu.count > 1 else ""
    left = "" if run.headroom is None else f", which leaves {format_size(run.headroom)}"
    return f"the peak is {format_size(on_gpu(run, 'peak_allocated', gpu))}{where}{left}."


def _peak_so_far(run: Run) -> str:
    peak = on_gpu(run, "peak_allocated", fullest_gpu(run))
    steps = f" ({_counted(_steps(run), 'step')})" if _steps(run) else ""
    return f"What ran{steps} peaked at {format_size(peak)}." if peak else ""


def _work(run: Run) -> str:
    """Return how much of the job was run."""
    work, steps = run.work, _steps(run)
    if run.serving and not (steps or is_cut_short(run)):
        # Most of the model's calls are vLLM's own warm-up.
        return ""
    done = [_counted(steps, "step")] if steps else [_counted(work.model_calls, "model call")] * bool(work.model_calls)
    counts = " and ".join(done + [_counted(work.evaluations, "evaluation")] * bool(work.evaluations and steps))
    if work.ending in ("endless", "long"):
        loop = "An endless loop" if work.ending == "endless" else "A loop with no end in sight"
        extent = f"{loop} was stopped once it was steady{f', after {counts}' if counts else ''}"
    elif is_cut_short(run):
        extent = f"The job has {work.planned_steps:,} steps" if work.planned_steps else "The rest wasn't run"
    else:
        extent = f"All {counts}" if counts and not counts.startswith("1 ") else "It ran to its end"
    has_batch = work.largest_batch and not run.caught_oom
    return f"{extent}; the largest batch was {_shape(work.largest_batch)}." if has_batch else f"{extent}."


def _doubt(warning: RunWarning, run: Run) -> str:
    """Return a warning that makes the verdict unknown, with what is missing where its own sentence doesn't say."""
    if warning.name == CAUGHT_OOM:
        return f"{warning.sentence} Nothing shows that it did that work again. Give it a size that needs no retry."
    if warning.name == GROWTH:
        return f"{warning.sentence} Whether the job ends before memory does isn't known."
    return warning.sentence


def remarks(run: Run) -> list[str]:
    """Return what a user must know of a job that fits: that it retried, is offloaded, or leaks."""
    said = []
    if recovery := run.recovery:
        times = "once" if recovery.refusals == 1 else f"{recovery.refusals:,} times"
        size = f"batch of {_shape(recovery.batch)}" if recovery.batch else f"request of {format_size(recovery.request)}"
        retry = f"with a {size}" if recovery.kind == "smaller" else "at the same size"
        said.append(f"It ran out of memory {times}, and finished by retrying {retry}.")
    said += [warning.sentence for warning in run.warnings if warning.name in SLOWER]
    return said + [leaks.sentence(leak, run.gpu.kind) for leak in leaks_of(run)[:1]]


def _failure(run: Run, judgment: Judgment) -> str:
    if leak := judgment.leak:
        planned = run.work.planned_steps
        end = "The loop has no end." if run.work.ending == "endless" else f"The job has {planned or 0:,} steps."
        return f"{leaks.sentence(leak, run.gpu.kind)} {end}"
    if not judgment.oom and run.engine_failure:
        return _first_line(run.error)
    if not judgment.oom:
        return f"the run ran out of memory{_after_steps(run)}: {_first_line(run.error)}"
    if run.outcome == "oom":
        return f"CUDA ran out of memory{_after_steps(run)}, {_request(judgment.oom, run)}."
    refusals = run.recovery.refusals if run.recovery else 1
    times = "," if refusals == 1 else f" {refusals:,} times, first"
    return f"CUDA ran out of memory{times} {_request(judgment.oom, run)}. The program caught that and dropped the work."


def _request(oom: Oom, run: Run) -> str:
    line = oom.origin.user_line or oom.origin.line
    where = (f" of GPU {oom.device}" if run.gpu.count > 1 else "") + (f" at {line}" if line else "")
    usable = f" of {format_size(oom.usable)}" if oom.usable else ""
    cause = ", because of fragmentation" if oom.cause == "fragmentation" else ", because of a leak" * bool(oom.leak)
    return f"asking for {format_size(oom.requested)}{where} with {format_size(oom.allocated)}{usable} allocated{cause}"
