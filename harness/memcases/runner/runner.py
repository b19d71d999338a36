"""Run a target's launches in turn, storing each run as it ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memcases.errors import CannotJudge
from memcases.progress import say
from memcases.results import store
from memcases.results.run import Run
from memcases.runner.execute import pool
from memcases.runner.execute.workers import WorkerLost
from memcases.runner.plan.launches import Launch
from memcases.targets.target import Target

VERDICT_CODES = {"fits": 0, "does-not-fit": 1, "unknown": CannotJudge.exit_code}


def run_launches(launches: Sequence[Launch]) -> Iterator[Run]:
    """Measure, store and yield each launch's run. A lost worker is raised only after the other launches have run."""
    remarked: set[str] = set()
    lost: WorkerLost | None = None
    expect(launches)
    for number, launch in enumerate(launches, 1):
        folder = launch.folder
        store.check_destination(folder, launch.target.name)
        if launch.machine.missing:
            say(f"Skipping {launch.variant.name}: {launch.machine.missing}")
            continue
        if len(launches) > 1:
            say(f"[{number}/{len(launches)}] {launch.variant.name}")
        if launch.machine.remark and launch.machine.remark not in remarked:
            remarked.add(launch.machine.remark)
            say(launch.machine.remark)
        try:
            run = pool.measure(launch)
        except WorkerLost as error:
            lost = lost or error
            continue
        store.add_run(folder, launch.target.name, run)
        yield run
    if lost:
        raise lost


def expect(launches: Sequence[Launch]) -> None:
    """Announce the launches that `run_launches` will be given, so that parallel jobs can start on them."""
    for launch in launches:
        store.check_destination(launch.folder, launch.target.name)
        launch.claim_folder()
    pool.expect([launch for launch in launches if not launch.machine.missing], keep=True)


def exit_code(target: Target, runs: Sequence[Run], strict: bool = False) -> int:
    """Return the command's exit code: 1 if any run failed, CannotJudge's if any can't be judged, or else 0."""
    codes = [_exit_code_of(run, target, strict) for run in runs] or [CannotJudge.exit_code]
    return min(filter(None, codes), default=0)


def _exit_code_of(run: Run, target: Target, strict: bool) -> int:
    """Return one run's code. A case goes by its expectations, and a run that used no GPU by its outcome."""
    if (strict and run.warnings) or not run.holds:
        return 1
    if run.verdict and not target.as_case():
        return VERDICT_CODES[run.verdict]
    if run.outcome == "oom" and not target.may_run_out:
        return 1
    return CannotJudge.exit_code if run.outcome in ("error", "timeout") else 0
