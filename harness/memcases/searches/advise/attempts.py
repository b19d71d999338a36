"""One trial run of `advise`: how to launch it, what it measured, and whether that can be trusted.

A fix that makes the program skip work also saves memory, so `Attempt.shortcoming` checks that a run with a fix did as
much as the unchanged program.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from memcases.analysis.verdict import SLOWER, is_cut_short, on_gpu
from memcases.environments.additions import PINS, added_package
from memcases.errors import BadInput, CannotJudge
from memcases.protocol.metrics import Metric, place_name
from memcases.protocol.trials import SURVEY, ProgramSurvey, Trial
from memcases.reports.text.verdict import how_to_settle, reason, settling_options
from memcases.results.growth import GROWTH, Growth
from memcases.results.json_decoder import decode
from memcases.results.layout import Layout
from memcases.results.run import CAUGHT_OOM, Run, RunWarning, Verdict
from memcases.runner.collect.verdict import with_verdict
from memcases.runner.execute.pool import measure
from memcases.runner.plan.launches import Launch
from memcases.searches.advise.drafts import Draft
from memcases.searches.advise.source_edits import Inapplicable
from memcases.searches.fit.answers import as_if_uncaught, steps_of
from memcases.searches.fit.gpu_counts import GpuCounts
from memcases.searches.fit.varied_value import first_launch

# These warnings are about the edge of one GPU's memory, and say nothing of a GPU with more.
_AT_THE_EDGE = (CAUGHT_OOM, "host-lead", "cudnn-workspace", "cudnn-recurrent", "torchscript", "upper-bound")
# A last batch that is dropped, or a count that is rounded, may shrink the same work to this share of it.
_ROUNDING = 0.98


@dataclass(frozen=True)
class Attempt:
    """A finished trial run, with each process's survey: its record of the models, optimizers and calls it saw."""

    launch: Launch
    run: Run
    surveys: list[ProgramSurvey]

    @property
    def survey(self) -> ProgramSurvey:
        """The survey of the process that called its models most often."""
        return max(self.surveys, key=lambda each: sum(call.calls for call in each.forwards), default=ProgramSurvey())

    @property
    def fullest_gpu(self) -> int:
        return max(range(self.run.gpu.count), key=lambda gpu: self.gpu_metric("peak_allocated", gpu))

    @property
    def peak(self) -> int:
        return self.gpu_metric("peak_allocated", self.fullest_gpu)

    @property
    def reserved(self) -> int:
        return max(self.gpu_metric("peak_reserved", gpu) for gpu in range(self.run.gpu.count))

    @property
    def layout(self) -> Layout:
        return self.run.peaks.get(place_name(self.fullest_gpu), Layout())

    @property
    def held(self) -> dict[str, int]:
        """The bytes in each memory category (role) at the fullest GPU's peak."""
        return self.layout.held

    @property
    def context_count(self) -> int:
        """How many processes have a CUDA context on the fullest GPU."""
        metric = str(Metric("peak_allocated", self.fullest_gpu))
        return max(1, sum(bool(process.metrics.get(metric)) for process in self.run.processes))

    @property
    def usable(self) -> int:
        """The bytes that torch can use on the fullest GPU, after CUDA contexts and NCCL's buffers."""
        return self.run.usable[self.fullest_gpu]

    @property
    def steps(self) -> int:
        return steps_of(self.run)

    @property
    def ranks(self) -> int:
        return sum(process.is_rank for process in self.run.processes)

    @property
    def was_stopped(self) -> bool:
        """Whether it was stopped after a number of steps, and not at the job's end or once a loop was steady."""
        return is_cut_short(self.run) and self.run.work.ending not in ("endless", "long")

    @property
    def leak(self) -> Growth | None:
        found = filter(None, (self.run.growth, *self.run.other_growth))
        return next((each for each in found if each.card is not None), None)

    @property
    def verdict(self) -> Verdict:
        """The verdict on its own GPUs. The OOM that they recorded and went past would have ended a real run."""
        return as_if_uncaught(self.run).verdict or "unknown"

    @property
    def verdict_with_room(self) -> Verdict:
        """The verdict on larger GPUs that would grant all of its requests."""
        warnings = [each for each in self.run.warnings if each.name not in _AT_THE_EDGE]
        return with_verdict(replace(self.run, caught_oom=None, recovery=None, warnings=warnings)).verdict or "unknown"

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def needs_less(self) -> bool:
        """Whether it ran out of memory, or a leak will. Otherwise saving more memory wouldn't settle anything."""
        return bool(self.run.caught_oom) or self.verdict == "does-not-fit"

    @property
    def doubt(self) -> str:
        """Why the verdict is unknown, and how to settle it. The first sentence may begin in lower case."""
        run = as_if_uncaught(self.run)
        return f"{reason(run)} {how_to_settle(settling_options(run))}".strip() if self.verdict == "unknown" else ""

    @property
    def is_fragmented(self) -> bool:
        """Whether fragmentation is all that keeps the run from fitting."""
        return bool(self.run.caught_oom) and self.peak <= self.usable

    @property
    def warnings(self) -> list[RunWarning]:
        """The run's warnings, without those about the OOM that the trial itself caught, or about timing past it."""
        ignored = (CAUGHT_OOM, "host-lead") if self.run.caught_oom else ()
        return [each for each in self.run.warnings if each.name not in ignored]

    def reworded(self, reword: Callable[[str], str]) -> Attempt:
        run = replace(
            self.run,
            error=self.run.error and reword(self.run.error),
            warnings=[
                RunWarning(each.name, reword(each.sentence), reword(each.settled_by)) for each in self.run.warnings
            ],
            assumptions={reword(name): reword(statement) for name, statement in self.run.assumptions.items()},
        )
        return replace(self, run=run)

    def without_growth(self) -> Attempt:
        warnings = [each for each in self.run.warnings if each.name != GROWTH]
        return replace(self, run=replace(self.run, growth=None, other_growth=[], warnings=warnings))

    def gpu_metric(self, measure: str, gpu: int) -> int:
        return on_gpu(self.run, measure, gpu)

    def failure(self) -> str | None:
        """Return why the run didn't reach its end, even on GPUs without limit, or None if it did."""
        if self.run.outcome == "completed":
            return None
        return (self.run.error or "it took all the memory that it was offered").strip().removesuffix(".")

    def shortcoming(self, base: Attempt, *, freezes: bool = False, offloads: bool = False) -> str | None:
        """Return why this run can't be compared with `base`, the unchanged program's, or None if it can.

        A fix that `freezes` weights, or `offloads` to the host, is allowed that.
        """
        if failure := self.failure():
            return f"Its run failed: {failure.splitlines()[0][:300]}."
        trial, after, before = self.launch.trial, self.survey, base.survey
        assert trial
        if {each.file for each in trial.rewrites} - {file for each in self.surveys for file in each.rewritten}:
            return "The program loads its code in a way that memcases can't change."
        known = {*(each.name for each in base.warnings), *(SLOWER if offloads else ())}
        if moved := [each for each in self.warnings if each.name in SLOWER and each.name not in known]:
            return moved[0].sentence
        # With more ranks, each one gets less of the same data.
        share = max(base.ranks, 1) / max(self.ranks, 1)
        counts = {
            "optimizer steps": (self.steps, max(min(base.steps, 2), int(base.steps * share * _ROUNDING)), base.steps),
            "samples through its models": (_samples(after), _samples(before) * share * _ROUNDING, _samples(before)),
            "calls that train nothing": (_eval_calls(after), int(_eval_calls(before) * share), _eval_calls(before)),
            "places that call a model": (len(after.forwards), len(before.forwards), len(before.forwards)),
            "phases": (len(_phases(self.run)), len(_phases(base.run)), len(_phases(base.run))),
        }
        if not any(model.is_sharded for model in after.models):
            counts["weights with gradients"] = (after.trained, 1 if freezes else before.trained, before.trained)
        for what, (count, least, whole) in counts.items():
            if count < least:
                return f"Its run did less than the program does: {count:,} {what}, not {whole:,}."
        return None


def attempt(launch: Launch) -> Attempt:
    run = measure(launch)
    return Attempt(
        launch, run, [decode(ProgramSurvey, each) for name, each in run.records.items() if name.startswith(SURVEY)]
    )


def launch_of(draft: Draft, base: Launch) -> Launch:
    """Return `base`, changed to run the draft's code with its settings and its number of GPUs."""
    launch = _on_more_gpus(draft, base, draft.gpus) if draft.gpus else base
    variant = replace(launch.variant, environment={**launch.variant.environment, **draft.environment})
    stand_ins = {draft.in_edited(place): value for place, value in launch.options.stand_ins.items()}
    options = replace(launch.options, stand_ins=stand_ins)
    try:
        paths = [str(added_package(each, launch.source.provide())) for each in draft.packages]
    except CannotJudge as error:
        raise Inapplicable(f"It needs {' and '.join(draft.packages)}, but memcases {error}") from None
    return replace(launch, variant=variant, options=options, trial=Trial(draft.rewrites(), draft.trainer, paths=paths))


def how_to_install(launch: Launch) -> str:
    """Return the command that installs the versions that the run was given, if it was given any."""
    paths = launch.trial.paths if launch.trial else []
    pins = dict.fromkeys(pin for path in paths for pin in Path(path, PINS).read_text(encoding="utf-8").split())
    return f"pip install {shlex.join(pins)}" if pins else ""


def how_to_start(draft: Draft, launch: Launch) -> str:
    """Return how to start the program on the draft's GPUs, which `Draft.change` leaves out."""
    if not draft.gpus:
        return ""
    gpus = launch.machine.describe()
    gpu = f"--gpu {gpus.count}x{gpus.card}"
    if launch.options.ranks:
        return f"Start it with torchrun on {gpus.count} GPUs (to check: {gpu} --ranks {gpus.count})"
    command = f" -- {shlex.join(launch.command)}" if draft.program.ranks and launch.command else ""
    return f"Run it on {gpus.count} GPUs (to check: {gpu}{command})"


def _on_more_gpus(draft: Draft, base: Launch, count: int) -> Launch:
    assert base.machine.gpus
    options = replace(base.options, gpu=f"{count}x{base.machine.gpus.card.name}")
    if draft.start_ranks:
        # Only rank 0 is run: all ranks run the same code on the same shapes, and it does whatever is done once.
        return first_launch(base.target, replace(options, ranks=count, live_ranks="0"))
    if options.ranks:
        return first_launch(base.target, replace(options, ranks=count))
    if count == draft.program.ranks:
        return base
    if not draft.program.ranks:
        return first_launch(base.target, options)
    joined = re.sub(r"(--nproc[-_]per[-_]node[=\0])\d+", r"\1gpu", "\0".join(base.command))
    joined = re.sub(r"(--num[-_](?:processes|gpus)[=\0])\d+", r"\1{cards}", joined)
    joined = re.sub(r"\0--nnodes[=\0]\d+", "", joined)
    try:
        if base.command:
            counts = GpuCounts(base.target, replace(options, arguments=joined.split("\0")))
            if count <= counts.most:
                return counts.launch_on(count)
    except BadInput:
        pass
    raise Inapplicable("There is no telling how to start it on more GPUs. See `memcases fit --fewest-cards`.")


def _samples(survey: ProgramSurvey) -> int:
    """Return how many samples went through the models. In a program that trains, only trained ones count."""
    return sum(each.samples for each in survey.forwards if each.trained or not survey.passes)


def _eval_calls(survey: ProgramSurvey) -> int:
    """Return how many calls trained nothing. Samples aren't counted, since a fix may shrink these batches too."""
    return sum(each.calls for each in survey.forwards if not each.trained)


def _phases(run: Run) -> set[str]:
    return {re.sub(r"#\d+", "", phase.name) for phase in run.phases}
