"""Measure one version for a bisection, or recall its run from the journal, and build environments ahead."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low

from memcases.environments import uv
from memcases.environments.cache import borrowing, digest
from memcases.environments.uv import Unavailable
from memcases.errors import CannotJudge
from memcases.progress import muted
from memcases.reports.text.verdict import how_to_settle, reason, settling_options
from memcases.results.bisection import OUTCOME
from memcases.results.run import Run, RunWarning, first_of_each
from memcases.runner.execute import pool
from memcases.runner.execute.single_run import measure
from memcases.runner.plan.environment_choice import LockedEnvironment
from memcases.runner.plan.executables import UnusableCommand
from memcases.runner.plan.launches import Launch
from memcases.searches.bisect.journal import Journal
from memcases.searches.bisect.pins import Pinner, Revision


@dataclass
class Sample:
    """One environment's runs so far, and the metric's value in each.

    After a failure, even a single one, `skipped` has the reason and `values` is empty.
    """

    source: LockedEnvironment | None = None
    runs: list[Run] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    skipped: str | None = None
    recalled: bool = False
    lacks_command: bool = False

    @property
    def warnings(self) -> list[RunWarning]:
        return first_of_each(warning for run in self.runs for warning in run.warnings)

    @property
    def typical_run(self) -> Run:
        """The run with the median value."""
        return self.runs[self.values.index(median_low(self.values))]

    def skip(self, why: str) -> None:
        self.values, self.skipped = [], why.rstrip(".")


@dataclass(frozen=True)
class Sampler:
    """Runs the workload in a given environment, and reads the search's metric from the run."""

    launch: Launch
    metric: str
    journal: Journal

    def sample(
        self,
        sample: Sample,
        source: Callable[[], LockedEnvironment],
        meanwhile: Callable[[], Sequence[LockedEnvironment]] = tuple,
    ) -> None:
        """Add a run to `sample`, or mark it as skipped.

        `meanwhile` is called just before a new run starts, and returns the environments that may be run in parallel.
        """
        try:
            with borrowing():
                sample.source = source()
                run = self.journal.recall(sample.source, len(sample.runs))
                sample.recalled = bool(run)
                run = run or self._measure(sample.source, meanwhile)
        except Unavailable:
            raise
        except (CannotJudge, UnusableCommand) as failure:
            sample.lacks_command = isinstance(failure, UnusableCommand)
            sample.skip(str(failure))
            return
        sample.runs.append(run)
        is_unknown = self.metric == OUTCOME and run.verdict == "unknown"
        if self.metric == OUTCOME and run.ran_out(self.launch.options.strict) and not (is_unknown and run.oom):
            sample.values.append(1)
        elif run.outcome in ("error", "timeout"):
            sample.skip(run.error or run.outcome)
        elif is_unknown:
            sample.skip(f"whether it fits is unknown: {reason(run)} {how_to_settle(settling_options(run))}".strip())
        elif self.metric == OUTCOME:
            sample.values.append(0)
        elif self.metric in run.metrics:
            sample.values.append(run.metrics[self.metric])
        elif run.outcome == "oom":
            sample.skip(f"it ran out of memory before {self.metric} was read, which `--metric {OUTCOME}` would follow")
        else:
            sample.skip(f"its run has no {self.metric}")

    def _measure(self, source: LockedEnvironment, meanwhile: Callable[[], Sequence[LockedEnvironment]]) -> Run:
        python = source.provide(whole=self.launch.needs_whole_stack)
        beside = meanwhile()
        if self.launch.options.log:
            os.write(self.launch.options.log, f"--- {source.label}, Python {source.python}\n".encode())
        launch, *others = (replace(self.launch, source=each, label=each.label) for each in (source, *beside))
        if launch.target.is_notebook:
            run = _measure_notebook(launch, python.parents[1])
        else:
            pool.expect([launch, *others])
            run = pool.measure(launch)
        self.journal.add(source, run)
        return run


def _measure_notebook(launch: Launch, environment: Path) -> Run:
    """Measure a notebook. Its executed copy is dropped, so that the one from `memcases run` stays in the results."""
    with tempfile.TemporaryDirectory(prefix="memcases-") as scratch, muted():
        launch = replace(launch, options=replace(launch.options, out=Path(scratch)))
        # A kernel's first run compiles IPython, and the heap freed afterwards hides about 20 MiB of a leak.
        marker = environment / f".ran-{digest(str(launch.script))}"
        if not marker.exists():
            if (first := measure(launch)).outcome in ("error", "timeout"):
                return first
            marker.touch()
        return measure(launch)


@contextlib.contextmanager
def building_ahead(pinner: Pinner, *, whole: bool) -> Iterator[Callable[[Sequence[Revision]], None]]:
    """Build the next environments while a version is being measured.

    Yields a function that names the versions to build next, in place of any that haven't been started.
    """
    workers: list[threading.Thread] = []
    queued: list[Future[None]] = []
    pool = ThreadPoolExecutor(1, initializer=lambda: workers.append(threading.current_thread()))

    def build(release: Revision) -> None:
        # A failure stays in its future. If the version is wanted after all, the search meets it again and reports it.
        with muted(), borrowing():
            pinner.stack_for(release).provide(whole=whole)

    def expect(releases: Sequence[Revision]) -> None:
        queued[:] = [future for future in queued if not (future.cancel() or future.done())]
        queued.extend(pool.submit(build, release) for release in releases)

    try:
        yield expect
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            while worker.is_alive():
                uv.interrupt(worker)
                worker.join(0.02)
