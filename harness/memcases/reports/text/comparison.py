"""The report of `memcases compare`: two runs side by side."""

from __future__ import annotations

from collections.abc import Sequence

from memcases.protocol.metrics import Metric
from memcases.reports.text import run_summary
from memcases.reports.text.blocks import Answer, Block, Group, Table, Text, plain
from memcases.reports.text.tables import Rows
from memcases.reports.text.verdict import VERDICTS
from memcases.results.comparison import Comparison, MovedLine, Side
from memcases.sizes import format_size

_MOST_LINES = 10
_MOST_PHASES = 40
_MOST_GPUS = 8
_MOST_VERSIONS = 12
_LONGEST_CODE = 80
_MEASURES = {"peak_allocated": "peak allocated", "peak_reserved": "peak reserved", "allocated": "allocated at end"}
_ON_HOST = {"peak": "host peak", "retained": "host retained"}


def as_text(found: Comparison) -> str:
    return plain(comparison_report(found))


def comparison_report(found: Comparison, most_lines: int = _MOST_LINES) -> Group:
    sides = [
        Text(f"{letter}: {describe(side)}", tone="neutral" if _is_whole(side) else "doubt")
        for letter, side in zip("AB", found.runs, strict=True)
    ]
    parts: list[Block] = [Group(sides), Answer(headline(found)), *map(Table, tables(found, most_lines))]
    return Group([*parts, Group(remarks(found))], is_spaced=True)


def _is_whole(side: Side) -> bool:
    return not side.warnings and side.outcome == "completed" and side.verdict in ("fits", None)


def describe(side: Side) -> str:
    verdict = f" ({VERDICTS[side.verdict]})" if side.verdict else ""
    return run_summary.warned(f"{side.name} [{side.gpu}]: {run_summary.OUTCOMES[side.outcome]}{verdict}", side.warnings)


def headline(found: Comparison) -> str:
    """Return a sentence on how the peak changed: that of the fullest GPU, or of the host where no GPU was used."""
    peaks = _highest(found, "peak_allocated")
    subject = f"The {_kind(found)}GPU peak" if any(peaks) else "The host peak"
    before, after = peaks if any(peaks) else found.metrics.get(str(Metric("peak")), [None, None])
    if before is None or after is None:
        return ""
    if before == after:
        return f"{subject} is {format_size(before)} in both."
    way = f"{'up' if after > before else 'down'} by {format_size(abs(after - before))}"
    said = f"{subject} goes {way}, from {format_size(before)} to {format_size(after)}."
    return f"{said} {most_moved(found, rising=after > before)}".rstrip()


def most_moved(found: Comparison, *, rising: bool) -> str:
    line = next((line for line in found.lines if (line.change > 0) == rising), None)
    return (
        f"The line that {'gains' if rising else 'loses'} most is {line.line} ({signed(line.change)})." if line else ""
    )


def tables(found: Comparison, most_lines: int = _MOST_LINES) -> list[Rows]:
    """Return the tables that have any rows: metrics, memory categories, phases and source lines."""
    roles = [_row(role, pair) for role, pair in found.roles.items()]
    every = [
        [_heading(""), *_metric_rows(found)],
        [_heading(f"at the {_kind(found)}GPU peak"), *roles],
        [_heading("phase"), *_phase_rows(found)],
        line_rows(found, most_lines),
    ]
    return [rows for rows in every if len(rows) > 1]


def line_rows(found: Comparison, most: int) -> Rows:
    rows = [(*_row(line.line, [line.before, line.after])[:-1], _about(line)) for line in found.lines[:most]]
    if rest := found.lines[most:]:
        sums = [sum(line.before for line in rest), sum(line.after for line in rest)]
        rows.append((*_row(f"{len(rest):,} more", sums)[:-1], ""))
    return [_heading(f"line, at the {_kind(found)}GPU peak"), *rows]


def remarks(found: Comparison) -> list[str]:
    named = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in found.versions.items()]
    more = f", and {len(named) - _MOST_VERSIONS} more" if named[_MOST_VERSIONS:] else ""
    return [*([f"Versions: {', '.join(named[:_MOST_VERSIONS])}{more}."] if named else []), *found.notes]


def _metric_rows(found: Comparison) -> list[Sequence[str]]:
    gpus = [gpu for gpu in _gpus(found) if any(found.metrics[str(Metric("peak_allocated", gpu))])]
    rows = []
    for measure, words in _MEASURES.items():
        if len(gpus) > _MOST_GPUS:
            rows.append(_row(f"highest {_kind(found)}GPU {words}", _highest(found, measure)))
            continue
        for gpu in gpus:
            rows.append(_row(f"{_kind(found)}GPU {gpu} {words}", _pair(found, Metric(measure, gpu))))
    rows += [_row(words, pair) for name, words in _ON_HOST.items() if any(pair := _pair(found, Metric(name)))]
    if any(side.growth for side in found.runs):
        rows.append(_row("growth a step", [side.growth.per_step if side.growth else 0 for side in found.runs]))
    return rows


def _phase_rows(found: Comparison) -> list[Sequence[str]]:
    """Return the phases' peaks in order. Of very many phases, only those that changed the most are kept."""
    pairs = {}
    for phase in found.phases:
        if any(peaks := _highest(found, "peak_allocated", phase)):
            pairs[f"{phase}: {_kind(found)}GPU peak"] = peaks
        pairs[f"{phase}: host peak"] = _pair(found, Metric("peak", phase=phase))
    shown = set(sorted(pairs, key=lambda name: -abs((pairs[name][1] or 0) - (pairs[name][0] or 0)))[:_MOST_PHASES])
    return [_row(name, pair) for name, pair in pairs.items() if name in shown]


def _gpus(found: Comparison) -> list[int]:
    count = max(side.gpu.count for side in found.runs)
    return [gpu for gpu in range(count) if str(Metric("peak_allocated", gpu)) in found.metrics]


def _pair(found: Comparison, metric: Metric) -> list[int | None]:
    return found.metrics.get(str(metric), [None, None])


def _highest(found: Comparison, measure: str, phase: str = "") -> list[int | None]:
    pairs = [_pair(found, Metric(measure, gpu, phase)) for gpu in _gpus(found)]
    return [max((size for pair in pairs if (size := pair[side]) is not None), default=None) for side in range(2)]


def _kind(found: Comparison) -> str:
    kinds = dict.fromkeys(side.gpu.kind for side in found.runs if side.gpu.kind != "none")
    return "".join(f"{kind} " for kind in ["/".join(kinds)] if kind)


def _heading(title: str) -> Sequence[str]:
    return (title, "A", "B", "change", "")


def _row(title: str, pair: Sequence[int | None]) -> Sequence[str]:
    before, after = pair
    cells = ["-" if size is None else format_size(size) for size in pair]
    if before is None or after is None or before == after:
        return (title, *cells, "", "")
    return (title, *cells, signed(after - before), f"{(after - before) / before:+.1%}" if before > 0 else "")


def signed(change: int) -> str:
    return ("+" if change > 0 else "") + format_size(change)


def _about(line: MovedLine) -> str:
    code = line.code if len(line.code) <= _LONGEST_CODE else f"{line.code[: _LONGEST_CODE - 3]}..."
    # Show the old line only if its code changed, and not if it merely moved.
    edited = line.was and ": " in line.was
    more = [f"was {line.was}"[: _LONGEST_CODE + 20] if edited else "", line.called_from and f"from {line.called_from}"]
    return "  ".join([code, *(f"({each})" for each in more if each)])
