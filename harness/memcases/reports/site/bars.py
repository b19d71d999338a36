"""Bar charts of memory, which templates/parts.html draws as HTML: their labels are text, at any width.

Each function returns None if there is nothing to draw.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from memcases.protocol.roles import GATHERED
from memcases.reports.plots.run_plots import RED, SKY, colour_of, in_order, segment_rows
from memcases.reports.text import advice as advice_text
from memcases.reports.text.bisection import metric_label
from memcases.reports.text.comparison import signed
from memcases.reports.text.live_ranks import LiveRank, live_ranks
from memcases.reports.text.peak_limits import layout_at_peak, peak_of
from memcases.reports.text.ranks import called, grouped
from memcases.results.advice import Advice
from memcases.results.bisection import OUTCOME, Bisection
from memcases.results.layout import FREE
from memcases.results.run import Run
from memcases.sizes import format_size

_MOST_BARS = 16
# A memory category is named as part of a difference if it makes up this share of it.
_WORTH_NAMING = 0.1
_HOLE, _CACHED, _REQUEST, _UNRESERVED, _WHOLE = "cached hole", "reserved beyond that", "the request", "not reserved", ""
_BACKGROUNDS = {
    _HOLE: "repeating-linear-gradient(135deg, #999 0 1px, transparent 1px 5px)",
    _CACHED: SKY,
    _REQUEST: RED,
    _UNRESERVED: "transparent",
    _WHOLE: "#2A8FD0",
    # Its colour in pictures is lost on a dark page.
    GATHERED: "#7B68C8",
}


@dataclass(frozen=True)
class Bar:
    """One bar, of `parts` that each have a size and a memory category. `note` gives its figures in words."""

    label: str
    note: str
    parts: Sequence[tuple[int, str]]


@dataclass(frozen=True)
class Chart:
    """Bars to one scale. `limit` is a size that is marked on each, and `limit_name` says what it is.

    Of one that `is_folded`, only the title shows until the reader opens it.
    """

    title: str
    bars: Sequence[Bar]
    limit: int = 0
    limit_name: str = ""
    is_folded: bool = False

    @property
    def scale(self) -> int:
        return max(1, self.limit, *(sum(size for size, _ in bar.parts) for bar in self.bars))

    @property
    def backgrounds(self) -> dict[str, str]:
        """The CSS background of each memory category that is drawn."""
        roles = (role for bar in self.bars for _, role in bar.parts)
        return {role: _BACKGROUNDS.get(role) or colour_of(role) for role in roles}


def peaks_compared(runs: Sequence[Run], labels: Sequence[str]) -> Chart | None:
    """Return a bar for each run's fullest GPU, with the categories in one order, and how it differs from the first."""
    named = [(label, run) for label, run in zip(labels, runs, strict=True) if run.gpu.count]
    drawn = [(label, run, held) for label, run in named if (held := layout_at_peak(run).held)]
    if len(drawn) < 2:
        return None
    order = in_order({role for *_, held in drawn for role in held})
    first_label, first, first_held = drawn[0]
    bars = []
    for label, run, held in drawn:
        ending = "" if run.outcome == "completed" else " until it " + ("ran out" if run.oom else "stopped")
        note = f"{format_size(peak_of(run)[0])}{ending}"
        if change := peak_of(run)[0] - peak_of(first)[0]:
            moved = {role: held.get(role, 0) - first_held.get(role, 0) for role in order}
            large = [f"{role} {signed(size)}" for role, size in moved.items() if abs(size / change) > _WORTH_NAMING]
            note += f": {signed(change)} against {first_label}" + (f" ({', '.join(large)})" if large else "")
        bars.append(Bar(label, note, [(held[role], role) for role in order if role in held]))
    kinds = " and ".join(dict.fromkeys(run.gpu.kind for _, run, _ in drawn))
    return Chart(f"The peak of each run's fullest {kinds} GPU, by role", bars)


def rank_peaks(run: Run) -> Chart | None:
    """Return a bar for each rank that ran, by memory category. Of many, equal ranks share one."""
    live = [rank for rank in live_ranks(run) if rank.layout.held]
    if not live:
        return None
    groups = [[rank] for rank in live]
    if len(live) > _MOST_BARS:
        groups = list(grouped(((rank.reserved, *sorted(rank.layout.held.items())), rank) for rank in live).values())
    highest = sorted(groups, key=lambda group: -group[0].allocated)[:_MOST_BARS]
    bars = [_rank_bar(group) for group in sorted(highest, key=lambda group: group[0].number)]
    title = f"Each rank's peak on {run.gpu}" + (", of the highest" if len(bars) < len(groups) else "")
    is_near = max(rank.reserved for rank in live) > run.gpu.total / 4
    return Chart(title, bars, run.gpu.total if is_near else 0, "the GPU")


def blocks_at_failure(run: Run) -> Chart | None:
    if not (oom := run.oom):
        return None
    bars = []
    for label, blocks in segment_rows(oom.layout):
        holes = [size for size, role in blocks if role == FREE]
        note = format_size(sum(size for size, _ in blocks))
        note += f", with a hole of {format_size(max(holes))}" if holes else ""
        bars.append(Bar(label, note, [(size, _HOLE if role == FREE else role) for size, role in blocks]))
    for name, size in ((_UNRESERVED, oom.free), (_REQUEST, oom.requested)):
        bars.append(Bar(name, format_size(size), [(size, name)]))
    who = "it" if oom.rank is None else f"rank {oom.rank}"
    title = f"The blocks of {run.gpu.kind} GPU {oom.device} when {who} ran out of memory"
    return Chart(title, bars, is_folded=oom.cause != "fragmentation")


def fixes(advice: Advice) -> Chart | None:
    tried = [(each, each.peak_allocated) for each in advice.remedies if each.helps and each.peak_allocated]
    if not tried:
        return None
    bars = [Bar("unchanged", format_size(advice.need), [(advice.need, _WHOLE)])]
    bars += [
        Bar(each.title, f"{format_size(peak)}, {advice_text.in_brief(each)}", [(peak, _WHOLE)]) for each, peak in tried
    ]
    return Chart("The virtual peak with each fix", bars, advice.usable, "what torch can use")


def by_version(found: Bisection) -> Chart | None:
    if found.metric == OUTCOME:
        return None
    marks = {change.after: f", {change.direction}" for change in found.changes}
    bars = [
        Bar(found.label(each.version), format_size(size) + marks.get(each.version, ""), [(max(size, 0), _WHOLE)])
        for each in found.probes
        if (size := each.value) is not None
    ]
    # The scale runs at least to --floor, so that noise doesn't look like a finding.
    title = f"{metric_label(found)}, by {found.unit} of {found.package}"
    return Chart(title, bars, found.floor, "the least change that counts")


def _rank_bar(group: Sequence[LiveRank]) -> Bar:
    first, mirrored = group[0], sum(len(rank.mirrors) for rank in group)
    label = called("rank", [rank.number for rank in group]) + (f", and {mirrored:,} mirrored" if mirrored else "")
    note = f"{format_size(first.allocated)} allocated, {format_size(first.reserved)} reserved"
    note += ", then out of memory" if any(rank.process.oom for rank in group) else ""
    parts = [(first.layout.held[role], role) for role in in_order(first.layout.held)]
    return Bar(label, note, [*parts, (max(0, first.reserved - sum(first.layout.held.values())), _CACHED)])
