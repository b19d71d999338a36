"""The report of `memcases bisect`, as text for a terminal and as Markdown for a bug report."""

from __future__ import annotations

from memcases.protocol.metrics import Metric
from memcases.reports.text import comparison, markdown
from memcases.reports.text.blocks import Answer, Block, Code, Group, Table, plain
from memcases.reports.text.run_summary import flagged, warned
from memcases.reports.text.tables import Rows
from memcases.results.bisection import OUTCOME, Bisection, ReleaseChange, TriedRelease
from memcases.results.run import Gpu
from memcases.sizes import format_size

_CAUSES = {
    "package": "Swapping {package} alone brings the change with it, so {package} is the cause.",
    "others": "Swapping {package} alone changes nothing, so {package} is NOT the cause: look among the others.",
    "together": "Swapping {package} alone doesn't account for the change: it takes one of the others too.",
    "unknown": "Neither side runs in the other's environment, so {package} is not proven to be the cause.",
}


def as_text(found: Bisection) -> str:
    return plain(bisection_report(found))


def bisection_report(found: Bisection) -> Group:
    parts: list[Block] = [_subject(found), Table(rows(found)), Group(_skips(found)), Group(_conditions(found))]
    for change in found.changes:
        commands = Group([Code(each) for each in change.commands.values()], "To reproduce each side:", indent=2)
        answer = Answer(headline(found, change), "bad" if change.direction == "up" else "good")
        parts.append(Group([*_details(found, change), commands], answer, indent=2))
        parts.append(Group([_compared(found, change)], indent=2))
        if change.to_commit:
            parts.append(Group([Group([Code(change.to_commit)], "To go on to the commit:", indent=2)], indent=2))
    return Group([*parts, "" if found.changes else Answer(no_change(found))], is_spaced=True)


def as_markdown(found: Bisection) -> str:
    parts = [] if found.changes else [markdown.escape(no_change(found))]
    for change in found.changes:
        commands = f"# {change.before}\n{change.commands['before']}\n# {change.after}\n{change.commands['after']}"
        parts += [f"### {markdown.escape(headline(found, change))}", *map(markdown.escape, _details(found, change))]
        parts += ["To reproduce each side:", markdown.code(commands, "sh")]
        parts += [markdown.code(compared, "text")] if (compared := plain(_compared(found, change))) else []
    machine = [f"Measured on {'; '.join(found.hardware.values())}."] if found.hardware else []
    remarks = [*_skips(found), *_conditions(found), *machine]
    parts += ["### Measurements", markdown.escape(_subject(found)), markdown.table(rows(found))]
    return "\n\n".join([*parts, "\n".join(f"- {markdown.escape(remark)}" for remark in remarks)]) + "\n"


def rows(found: Bisection) -> Rows:
    marks = {change.after: change.direction for change in found.changes}
    sized = found.metric != OUTCOME

    def row(tried: TriedRelease) -> tuple[str, ...]:
        spread = max(tried.figures) - min(tried.figures) if len(tried.figures) > 1 else None
        states = {"yanked": tried.yanked, "skipped": tried.skipped, "out of memory": sized and tried.ran_out}
        remarks = [marks.get(tried.version), *(state for state, applies in states.items() if applies)]
        return (
            found.label(tried.version),
            tried.day or "-",
            tried.python or "-",
            format_value(found.metric, tried.value),
            str(len(tried.figures) or "-"),
            "-" if spread is None else format_size(spread) if sized else "mixed" if spread else "none",
            flagged(", ".join(filter(None, remarks)), tried.warnings),
        )

    day = "committed" if found.repo else "released"
    return [(found.package, day, "python", metric_label(found), "runs", "spread", ""), *map(row, found.probes)]


def headline(found: Bisection, change: ReleaseChange) -> str:
    before, after = (found.probe(version).value or 0 for version in (change.before, change.after))
    size = "" if found.metric == OUTCOME else f" {change.direction} by {format_size(abs(after - before))},"
    line = (
        f"{found.package} {found.label(change.before)} -> {found.label(change.after)}: {metric_label(found)} "
        f"goes{size} from {format_value(found.metric, before)} to {format_value(found.metric, after)}"
    )
    return warned(line, found.warnings)


def no_change(found: Bisection) -> str:
    return warned(_why_no_change(found), found.warnings)


def _why_no_change(found: Bisection) -> str:
    first, last, unit = found.label(found.releases[0]), found.label(found.releases[-1]), found.unit
    lead = f"No change found from {found.package} {first} to {last}."
    values = [tried.value for tried in found.probes if tried.value is not None]
    if found.ends_differ:
        return f"{lead} The ends differ, but by a drift in which no one step measured stands out. Try a lower --floor."
    if found.noise > max(found.floor, found.floor_percent / 100 * max(map(abs, values))):
        lead += f" Runs of one {unit} disagree so much that the noise could hide one: make the workload repeatable."
    if len(found.probes) < len(found.releases) or "yanked" in found.left_out.values():
        return f"{lead} The ends agree, which proves nothing about the {unit}s between them: --scan measures all."
    if len(values) < len(found.releases):
        return f"{lead} That says nothing of the {unit}s that were skipped."
    but = f" but the pre-releases {', '.join(found.left_out)}: see --pre" if found.left_out else ""
    return f"{lead} Every {unit} was measured{but}."


def metric_label(found: Bisection) -> str:
    return f"{found.metric} (virtual)" if is_virtual(found.metric, found.gpu) else found.metric


def is_virtual(metric: str, gpu: Gpu) -> bool:
    """Return whether a metric comes from a virtual GPU. The host's measurements are real on any GPU."""
    key = Metric.parse(metric)
    return gpu.kind == "virtual" and not (key and key.card is None)


def format_value(metric: str, value: int | None) -> str:
    if value is None:
        return "-"
    return ("out of memory" if value else "completed") if metric == OUTCOME else format_size(value)


def one_line(words: str | None) -> str:
    """Return a workload's message on one line, without characters that would steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in words or "")


def _compared(found: Bisection, change: ReleaseChange) -> Block:
    if not (sides := change.comparison):
        return ""
    metric = Metric.parse(found.metric)
    on_host = metric is not None and metric.card is None
    verdict = "" if on_host else comparison.most_moved(sides, rising=change.direction == "up")
    lead = f"A is {sides.runs[0].name}, and B is {sides.runs[1].name}."
    return Group([lead, *map(Table, comparison.tables(sides)), Group(sides.notes), verdict], is_spaced=True)


def _subject(found: Bisection) -> str:
    name = f"{found.target} ({found.variant})" if found.variant else found.target
    held = f", holding {', '.join(found.held)}" if found.held else ""
    return f"{name} with {found.gpu}{held}: tried {len(found.probes)} of {len(found.releases)} {found.unit}s."


def _skips(found: Bisection) -> list[str]:
    return [f"Skipped {found.label(each.version)}: {one_line(each.skipped)}." for each in found.probes if each.skipped]


def _conditions(found: Bisection) -> list[str]:
    threshold = (
        f"A change must exceed {format_size(found.floor)}, {found.floor_percent:g}% of its larger side, "
        f"and the noise, {format_size(found.noise)}."
    )
    lead = "The virtual figures assume" if found.gpu.kind == "virtual" else "The figures assume"
    assumed = [f"{lead}: {statement}" for statement in found.assumptions.values()]
    return [*([threshold] if found.metric != OUTCOME else []), *found.notes, *assumed]


def _details(found: Bisection, change: ReleaseChange) -> list[str]:
    lines = []
    if change.skipped:
        suspects = f"{', '.join(map(found.label, change.skipped))} or {found.label(change.after)}"
        lines.append(
            f"This is a range, since the {found.unit}s inside it were skipped: the change came with {suspects}."
        )
    if found.repo:
        lines += [f"{each} {one_line(found.probe(each).subject)}" for each in (*change.skipped, change.after)]
    if change.left_out:
        named = ", ".join(f"{version} ({why})" for version, why in change.left_out.items())
        lines.append(f"It may have come first in a version that was left out: {named}. See --pre and --yanked.")
    if not change.differences:
        return [*lines, "Nothing else differs between the two sides."]
    others = (f"{each.name} {each.before or 'absent'} -> {each.after or 'absent'}" for each in change.differences)
    lines.append(f"The two sides also differ in: {', '.join(others)}.")
    for swap in change.swaps:
        result = f"skipped: {one_line(swap.skipped)}" if swap.skipped else format_value(found.metric, swap.value)
        label = "" if swap.skipped else metric_label(found).removeprefix(found.metric)
        guest, host = found.label(swap.version), found.label(swap.environment_of)
        lines.append(f"{guest} with everything else as for {host}: {result}{label}.")
    return [*lines, _CAUSES[change.cause].format(package=found.package)]
