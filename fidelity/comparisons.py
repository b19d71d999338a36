"""Make a comparison of the programs asked for, print its table, and return the rows that fail."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fidelity import checks
from fidelity.catalog import PROGRAMS_BY_NAME, select
from fidelity.published import SETUPS
from fidelity.recordings import read_recordings, record_each
from fidelity.running import interpreter, interpreter_like
from memcases.errors import BadInput
from memcases.progress import say
from memcases.reports.text.tables import aligned
from memcases.runner.plan.gpu_choice import choose_gpus

_CPU = "cpu"


def with_published(asked: Sequence[str], python: str | None) -> list[checks.Row]:
    names = select(asked, [*(setup.name for setup in SETUPS), _CPU])
    setups = [setup for setup in SETUPS if setup.name in names]
    rows: list[checks.Row] = []
    try:
        for setup in setups:
            say(f"Running {setup.name} on a virtual {setup.card}")
            rows += checks.against_published(setup, python or interpreter(setup.stack))
    finally:
        _show(checks.PUBLISHED_HEADING, rows)
    for statement in dict.fromkeys(setup.unknown for setup in setups if setup.unknown):
        print(f"{', '.join(setup.name for setup in setups if setup.unknown == statement)}:\n  {statement}")
    on_cpu = list(checks.against_cpu(python or interpreter("current"))) if _CPU in names else []
    _show(checks.CPU_HEADING, on_cpu)
    return [row for row in (*rows, *on_cpu) if row.fails]


def with_gpu(asked: Sequence[str], python: str | None) -> list[checks.Row]:
    names = select(asked, PROGRAMS_BY_NAME)
    choose_gpus("real")
    rows: list[checks.Row] = []
    for real in record_each(names, lambda stack: python or interpreter(stack, whole=True)):
        rows += checks.against_real(real, python or interpreter(PROGRAMS_BY_NAME[real.name].stack, whole=True))
    _show(checks.REAL_HEADING, rows)
    return [row for row in rows if row.fails]


def with_recordings(folder: Path, asked: Sequence[str], python: str | None) -> list[checks.Row]:
    recordings = read_recordings(folder)
    if not recordings:
        raise BadInput(f"there is no recording under {folder}. Make some with --record.")
    names = select(asked, [real.name for real in recordings])
    rows: list[checks.Row] = []
    for real in recordings:
        if real.name in names:
            say(f"Running {real.name} on a virtual {real.machine}")
            rows += checks.against_real(real, python or interpreter_like(real))
    _show(checks.REAL_HEADING, rows)
    return [row for row in rows if row.fails]


def _show(heading: Sequence[str], rows: Sequence[checks.Row]) -> None:
    if rows:
        print(f"\n{aligned([heading, *(row.cells for row in rows)])}\n", flush=True)
