"""Describe the memory that a phase retained, split by cause: live tensors, garbage, freed heap and so on."""

from __future__ import annotations

from memcases.protocol.metrics import Metric
from memcases.reports.text.blocks import Answer, Block, Code, Group, Table, plain
from memcases.reports.text.tables import Rows
from memcases.results.retention import HOST_PARTS, Cycle
from memcases.results.run import Run
from memcases.sizes import format_size

# Each part's name, what gives it back, and its colour in Okabe and Ito's palette.
PARTS = {
    "live_tensors": ("live tensors", "dropping the references", "#D55E00"),
    "live_other": ("other live memory", "dropping the references", "#CC79A7"),
    "garbage": ("garbage", "gc.collect()", "#E69F00"),
    "freed_heap": ("freed heap", "malloc_trim(0)", "#56B4E9"),
    "file_backed": ("file-backed", "the kernel, when it needs to", "#999999"),
}
_MEANINGS = {
    "leak": "a leak: memory is still in use after the collector has run",
    "cycle": "a cycle: memory waits for the collector",
    "not a leak": "not a leak",
}
_CYCLES_SHOWN = 3


def describe(run: Run) -> str:
    """Describe every phase whose retained memory was split by cause. The text is empty if there is none."""
    return plain(retention_report(run))


def retention_report(run: Run) -> Group:
    return Group([_phase_report(run, phase) for phase in run.retention], is_spaced=True)


def _phase_report(run: Run, phase: str) -> Group:
    found = run.retention[phase]
    parts: list[Block] = [Table(part_rows(run, phase)), *map(_cycle, found.cycles[:_CYCLES_SHOWN])]
    return Group(parts, Answer(f"What {phase!r} retains is {_MEANINGS[found.verdict]}."), indent=2)


def part_rows(run: Run, phase: str) -> Rows:
    rows = [("where", "what", "size", "returned by")]
    for part in HOST_PARTS:
        name, returned_by, _ = PARTS[part]
        rows.append(("host", name, format_size(run.metrics[str(Metric(part, phase=phase))]), returned_by))
    for device in range(run.gpu.count):
        gpu = f"{run.gpu.kind} GPU {device}"
        if str(Metric("live", device, phase)) in run.metrics:
            live, garbage, allocated, reserved = (
                run.metrics[str(Metric(name, device, phase))] for name in ("live", "garbage", "allocated", "reserved")
            )
            rows.append((gpu, "live", format_size(live), PARTS["live_tensors"][1]))
            rows.append((gpu, "garbage", format_size(garbage), "gc.collect(), then empty_cache()"))
            rows.append((gpu, "cached", format_size(reserved - allocated), "empty_cache()"))
    return rows


def _cycle(cycle: Cycle) -> Code:
    holder = f"{cycle.count} x {cycle.holder}" if cycle.count > 1 else cycle.holder
    lines = [
        f"{format_size(cycle.size)} held by {holder}" + (f" ({cycle.defined_at})" if cycle.defined_at else ""),
        f"  reaches itself by     {cycle.loop}",
        f"  reaches the bytes by  {cycle.path}",
    ]
    return Code("\n".join(lines))
