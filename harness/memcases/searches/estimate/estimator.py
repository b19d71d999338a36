"""The search behind `estimate`: run the model's script, then find how much more would fit, or what would."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from memcases.errors import BadInput
from memcases.hardware import GpuSpec
from memcases.protocol import roles
from memcases.reports.text.estimate import serving_summary, summary
from memcases.results.estimate import Alternative, Estimate, Largest
from memcases.results.outputs import Outputs
from memcases.runner.plan.flags import as_words
from memcases.runner.plan.options import Options
from memcases.scratch import scratch_folder
from memcases.searches.estimate import alternatives
from memcases.searches.estimate.scripts import serving_flags
from memcases.searches.estimate.serving import Served, ServingTrials
from memcases.searches.estimate.settings import Settings, with_defaults
from memcases.searches.estimate.trials import Trials, Tried
from memcases.targets.models import Model

SEARCHES = ("batch", "length", "none")
_ONE_USUAL_GPU = GpuSpec(alternatives.USUAL_GPU, 1)


def check(model: Model, asked: Settings, gpus: GpuSpec | None, search: str | None) -> None:
    """Raise BadInput for any mistake in the settings, before anything is built or written."""
    with_defaults(asked, model, gpus or _ONE_USUAL_GPU)
    if search == "length" and model.is_pipeline:
        raise BadInput("a pipeline of diffusers' has no length. Give --search batch.")


def estimate(model: Model, asked: Settings, gpus: GpuSpec | None, search: str | None, options: Options) -> Estimate:
    """Return the estimate, and save its script in `options.out`. Without `gpus`, it is for the smallest that fit.

    `search` is one of SEARCHES. By default it is for the batch, if `gpus` are named.
    """
    assert options.out
    with scratch_folder("memcases-estimate-", Path(tempfile.gettempdir())) as folder:
        trials = (ServingTrials if asked.task == "serve" else Trials)(model, options, folder)
        base = trials.run(asked, gpus or _ONE_USUAL_GPU)
        largest, changes, setups = None, [], []
        if not gpus and (base.fits or base.lacks_memory):
            setups = list(alternatives.smallest_setups(trials, asked, base))
            base = next((each for each in setups if each.fits), base)
        if search != "none" and (gpus or search) and (base.fits or base.lacks_memory):
            largest = _largest(trials, base, search)
        if search != "none" and base.lacks_memory:
            changes = list(alternatives.leaner_settings(trials, asked, base))
            setups = list(alternatives.other_gpus(trials, asked, base)) if gpus else setups
        script = Outputs(options.out).copy_in(base.script.file, base.script.file.name)
    found, run = base.attempt, base.run
    answer = Estimate(
        verdict=base.verdict,
        need=base.need,
        headroom=run.headroom,
        script=str(script.absolute()),
        model=model.name,
        gpu=run.gpu,
        settings=base.settings.given(),
        summary=summary(run, base.need, found.usable),
        usable=found.usable,
        held=found.held if base.need else {},
        of_activations=found.layout.of_activations if base.need else {},
        largest=largest,
        changes=[_alternative(each, _added_options(each.asked, asked)) for each in changes],
        setups=[_alternative(each, ["--gpu", str(each.gpus)]) for each in setups],
        warnings=found.warnings,
        assumptions=run.assumptions,
        versions=run.versions,
    )
    return _with_serving(answer, base, model) if isinstance(base, Served) else answer


def _with_serving(answer: Estimate, base: Served, model: Model) -> Estimate:
    """Return the estimate in vLLM's terms. Past an OOM, its figures would be those of no GPU."""
    run, share = base.run, base.settings.gpu_memory_utilization or 1
    (_, name), *flags = serving_flags(model, base.settings, base.gpus.count)
    return replace(
        answer,
        summary=serving_summary(run, base.need, base.requests, base.settings.length or 0, share),
        serving=None if run.oom or run.caught_oom else run.serving,
        held=answer.held if run.outcome == "completed" else {},
        command=["vllm", "serve", name, *(word for flag in flags for word in flag)],
    )


def _largest(trials: Trials, base: Tried, search: str | None) -> Largest | None:
    """Search for the largest batch or length. By default it is the length if not even one row fits."""
    if isinstance(base, Served) and not (search or base.lacks_memory):
        # The verdict already says how many requests the cache holds.
        return None
    if base.held(roles.PARAMETERS, roles.GRADIENTS, roles.OPTIMIZER_STATE) > base.attempt.usable:
        return None
    is_too_long = not base.fits and (base.settings.batch or 1) == 1 and base.settings.length
    return trials.largest(base, search or ("length" if is_too_long else "batch"))


def _added_options(settings: Settings, asked: Settings) -> list[str]:
    """Return the options that turn `asked` into `settings`."""
    changed = {name: value for name, value in settings.given().items() if value != getattr(asked, name)}
    words = as_words(replace(Settings(settings.task), **changed))
    return words if "task" in changed else words[2:]


def _alternative(tried: Tried, options: list[str]) -> Alternative:
    return Alternative(options, tried.run.gpu, tried.verdict, tried.need, tried.run.headroom)
