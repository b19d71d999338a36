"""The main loop of a bisection: measure the versions that the search asks for, then explain each change.

`search.survey` decides what to measure next, and refers to a version by its position in the range. `Bisector.search`
measures until nothing more is wanted, and `_conclude` then builds the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

from memcases.analysis.comparison import compare
from memcases.environments.package_index import without_credentials
from memcases.errors import BadInput, CannotJudge, unknown
from memcases.progress import say
from memcases.protocol.metrics import Metric
from memcases.reports.text.bisection import format_value, is_virtual, one_line
from memcases.reports.text.run_summary import flagged
from memcases.results.bisection import OUTCOME, Bisection, Cause, ReleaseChange, Swap, TriedRelease
from memcases.results.run import CAUGHT_OOM, RunWarning, first_of_each
from memcases.runner.plan.environment_choice import LockedEnvironment
from memcases.searches.bisect.changes import blame, command, commit_command, differences
from memcases.searches.bisect.commits import Commit
from memcases.searches.bisect.pins import Pinner, Revision
from memcases.searches.bisect.question import Question, Scope
from memcases.searches.bisect.sampler import Sample, Sampler, building_ahead
from memcases.searches.bisect.search import SearchState, Threshold, survey
from memcases.sizes import MiB

# Half of the environments built on a guess are never used, which costs too much for a package the size of torch.
_LARGEST_PREBUILD = 100 * MiB
_FAMILY = Metric("family_peak")


class Bisector:
    """Runs one search, and keeps the runs of each version that it has tried."""

    def __init__(self, question: Question, scope: Scope, pinner: Pinner, sampler: Sampler) -> None:
        self._question, self._scope, self._pinner, self._sampler = question, scope, pinner, sampler
        self._releases = scope.releases
        self._samples: dict[int, Sample] = {}
        self._floor, self._percent = (0, 0.0) if scope.metric == OUTCOME else (question.floor, question.floor_percent)

    def search(self) -> Bisection:
        with building_ahead(self._pinner, whole=self._sampler.launch.needs_whole_stack) as expect:
            while (state := self._survey()).wanted:
                position = state.wanted[0]
                sample = self._samples.setdefault(position, Sample())
                source = partial(self._pinner.stack_for, self._releases[position])
                self._sampler.sample(sample, source, partial(self._look_ahead, state, expect))
                if sample.skipped and position in (0, len(self._releases) - 1):
                    self._raise_for_end(position, sample)
                self._report(position, sample)
        return self._conclude(state)

    def _survey(self) -> SearchState:
        values = {position: sample.values for position, sample in self._samples.items()}
        return survey(len(self._releases), values, self._floor, self._percent / 100, scan=self._question.scan)

    def _look_ahead(self, state: SearchState, build: Callable[[Sequence[Revision]], None]) -> list[LockedEnvironment]:
        """Start building the next environments, and return those that other jobs may run meanwhile."""
        build(self._next_to_build(state))
        launch, key = self._scope.launch, Metric.parse(self._scope.metric)
        if key and key.card is None and not launch.options.slurm:
            return []
        small = [position for position in state.likely if self._releases[position].size <= _LARGEST_PREBUILD]
        environments = []
        for position in [*state.wanted[1:], *small][: launch.options.jobs - 1]:
            with contextlib.suppress(CannotJudge):
                environments.append(self._pinner.stack_for(self._releases[position]))
        return environments

    def _next_to_build(self, state: SearchState) -> list[Revision]:
        guesses = [position for position in state.likely if self._releases[position].size <= _LARGEST_PREBUILD]
        return [self._releases[position] for position in [*state.wanted, *guesses] if position not in self._samples][:2]

    def _raise_for_end(self, position: int, sample: Sample) -> None:
        """Raise the error for an end of the range that can't be measured."""
        self._sampler.journal.forget_failures()
        outcomes = [run.outcome for run in sample.runs]
        if position == 0 and outcomes == ["completed"] and self._scope.metric != OUTCOME:
            raise unknown("metric", self._scope.metric, [OUTCOME, *sample.runs[0].metrics])
        if position == 0 and sample.lacks_command:
            raise BadInput(f"with {self._pinner.name} {self._releases[0].label}, {sample.skipped}.")
        flag = "--to" if position else "--from"
        raise CannotJudge(
            f"{self._pinner.name} {self._releases[position].label} can't be measured: {one_line(sample.skipped)}. "
            f"Both ends must run: choose another {flag}, or add what it needs with --with or --python."
        )

    def _report(self, position: int, sample: Sample) -> None:
        if sample.skipped:
            result = f"skipped: {one_line(sample.skipped)}"
        else:
            result = format_value(self._scope.metric, sample.values[-1])
            remarks = {
                "virtual": is_virtual(self._scope.metric, sample.runs[-1].gpu),
                f"run {len(sample.runs)}": len(sample.runs) > 1,
                "measured before": sample.recalled,
            }
            result = ", ".join([result, *(remark for remark, applies in remarks.items() if applies)])
        result = flagged(result, sample.warnings)
        state = self._survey()
        left = f"about {state.left} left" if state.left else "confirming" if state.wanted else "none left"
        say(f"[{len(self._samples)} tried, {left}] {self._pinner.name} {self._releases[position].label}: {result}")

    def _conclude(self, state: SearchState) -> Bisection:
        changes = [self._change(before, after, state.threshold) for before, after in state.steps]
        self._sampler.journal.forget_failures()
        launch, first, last = self._scope.launch, self._samples[0], self._samples[len(self._releases) - 1]
        runs = [run for sample in self._samples.values() for run in sample.runs]
        notes = [
            f"{name} changed during the search, so the runs may not be comparable."
            for name in sorted(self._sampler.journal.disturbed)
        ]
        notes += self._scope.notes
        if not all(release.day for release in self._releases):
            notes.append("The index gives no upload dates, so each version got the newest dependencies that it allows.")
        if _is_of_first_process(self._scope.metric) and any(len(run.processes) > 1 for run in runs):
            notes.append(f"{self._scope.metric} is of the first process alone. --metric {_FAMILY} follows them all.")
        strict = launch.options.strict
        tried = [_tried_release(self._releases[at], self._samples[at], strict) for at in sorted(self._samples)]
        return Bisection(
            target=launch.target.name,
            variant=launch.variant.name if launch.target.as_case() else None,
            package=self._pinner.name,
            metric=self._scope.metric,
            gpu=first.runs[0].gpu,
            changes=changes,
            probes=tried,
            releases=[str(release.version) for release in self._releases],
            scan=self._question.scan,
            ends_differ=state.threshold.separates(first.values, last.values),
            noise=round(state.threshold.noise),
            floor=self._floor,
            floor_percent=self._percent,
            left_out={str(version): why for version, why in self._scope.left_out.items()},
            held=self._held(),
            notes=notes,
            assumptions={name: statement for run in reversed(runs) for name, statement in run.assumptions.items()},
            hardware=first.runs[0].hardware,
            warnings=self._warnings(),
            strict=strict,
            repo=self._scope.clone.address if self._scope.clone else None,
        )

    def _held(self) -> list[str]:
        return [without_credentials(requirement) for requirement in self._pinner.held.requirements]

    def _warnings(self) -> list[RunWarning]:
        """Return the warnings of the runs that gave measurements, except a caught OOM that was counted as an OOM."""
        counted = CAUGHT_OOM if self._scope.launch.options.strict and self._scope.metric == OUTCOME else None
        return first_of_each(
            warning.at(f"{self._pinner.name} {self._releases[at].label}")
            for at, sample in sorted(self._samples.items())
            for warning in sample.warnings
            if not sample.skipped and warning.name != counted
        )

    def _change(self, before: int, after: int, threshold: Threshold) -> ReleaseChange:
        """Describe the change between two positions, and test its cause if other packages differ too."""
        (old, earlier), (new, later) = sides = [(self._releases[at], self._samples[at]) for at in (before, after)]
        assert earlier.source and later.source
        others = differences(self._pinner.name, earlier.source, later.source)
        cause: Cause = "package"
        swaps: list[Swap] = []
        if others:
            cause, swaps = blame(sides[0], sides[1], self._pinner, self._sampler, threshold)
        repeat = partial(command, self._question.target, self._scope.launch, pinner=self._pinner)
        names = [f"{self._pinner.name} {release.label}" for release in (old, new)]
        left_out, to_commit = {}, None
        if not isinstance(old, Commit) and not isinstance(new, Commit):
            left_out = {
                str(each): why for each, why in self._scope.left_out.items() if old.version < each < new.version
            }
            if cause != "others":
                to_commit = commit_command(self._question, self._scope.launch, self._held(), *sides)
        return ReleaseChange(
            before=str(old.version),
            after=str(new.version),
            direction="up" if median(later.values) > median(earlier.values) else "down",
            skipped=[str(release.version) for release in self._releases[before + 1 : after]],
            left_out=left_out,
            differences=others,
            cause=cause,
            swaps=swaps,
            commands={"before": repeat(sides[0]), "after": repeat(sides[1])},
            comparison=compare(earlier.typical_run, later.typical_run, names),
            to_commit=to_commit,
        )


def _is_of_first_process(metric: str) -> bool:
    key = Metric.parse(metric)
    return key is not None and key.card is None and not key.phase and key != _FAMILY


def _tried_release(release: Revision, sample: Sample, strict: bool) -> TriedRelease:
    return TriedRelease(
        version=str(release.version),
        value=round(median(sample.values)) if sample.values else None,
        figures=sample.values,
        python=sample.source.python if sample.source else None,
        day=release.day,
        yanked=release.yanked,
        ran_out=any(run.ran_out(strict) for run in sample.runs),
        skipped=sample.skipped,
        warnings=sample.warnings,
        subject=release.subject if isinstance(release, Commit) else None,
    )
