"""The report of `memcases fit`: a search for the largest value that fits, or for the fewest GPUs."""

from __future__ import annotations

from memcases.protocol.metrics import Metric
from memcases.reports.text import oom_explanation
from memcases.reports.text.blocks import Answer, Block, Bullets, Code, Group, Table, Tone, plain
from memcases.reports.text.run_summary import flagged, warned
from memcases.reports.text.tables import Rows, spans
from memcases.reports.text.verdict import how_to_settle
from memcases.results.fit import Fit, TriedValue
from memcases.sizes import format_size

_UNKNOWN = {"error": "unknown: failed", "timeout": "unknown: timed out"}


def describe_fit(fit: Fit) -> str:
    return plain(fit_report(fit))


def fit_report(fit: Fit) -> Group:
    gpus = f"{fit.gpu.kind} {fit.gpu.card}" if fit.fewest_cards else fit.gpu
    lead = "The GPU figures are virtual, and assume:" if fit.gpu.kind == "virtual" else "These figures assume:"
    tone: Tone = "doubt" if fit.warnings or not fit.settled else "bad" if fit.fits is None else "good"
    parts: list[Block] = [
        Group([Table(probe_rows(fit))], f"{fit.variant} [{fit.stack}; {gpus}]", indent=2),
        _failure(fit),
        _worst_rank(fit),
        Bullets(lead, list(fit.assumptions.values()), is_folded=True),
        Group([Answer(finding(fit), tone), _caveat_on_gpus(fit) if fit.fewest_cards else _caveat(fit)]),
    ]
    return Group(parts, is_spaced=True)


def answer(tried: TriedValue) -> str:
    if tried.fits is None:
        return flagged(_UNKNOWN.get(tried.outcome, "unknown"), tried.warnings)
    return flagged("fits" if tried.fits else "did no work" if tried.no_work else "out of memory", tried.warnings)


def probe_rows(fit: Fit) -> Rows:
    """Return a row for each value that was tried. Where there are several GPUs, a peak is that of the fullest."""
    columns = {"host peak": [Metric("peak")]}
    # This is what --max-memory limits. The host's peak is the first process's alone, and starts from its imports.
    if any(str(Metric("family_peak")) in tried.metrics for tried in fit.probes):
        columns["all processes, with libraries"] = [Metric("family_peak")]
    if fit.gpu.count:
        devices = range(fit.high if fit.fewest_cards else fit.gpu.count)
        columns = {
            f"{fit.gpu.kind} GPU peak {kind}": [Metric(f"peak_{kind}", device) for device in devices]
            for kind in ("allocated", "reserved")
        }

    def cell(tried: TriedValue, keys: list[Metric]) -> str:
        sizes = [tried.metrics[name] for name in map(str, keys) if name in tried.metrics]
        return format_size(max(sizes)) if sizes else "-"

    in_order = sorted(fit.probes, key=lambda tried: tried.value)
    rows = [(str(each.value), answer(each), *(cell(each, keys) for keys in columns.values())) for each in in_order]
    return [(fit.parameter, "", *columns), *rows]


def finding(fit: Fit) -> str:
    found = _fewest(fit) if fit.fewest_cards else _largest(fit)
    if fit.steps:
        lead = "In the first step" if fit.steps == 1 else f"In the first {fit.steps:,} steps"
        found = f"{lead}, {found.replace('The ', 'the ', 1)}"
    return warned(found, fit.warnings)


def _doubt(fit: Fit) -> str:
    """Return the reason of the unknown value that is nearest to the answer, if it is no crash, and how to settle it."""
    low, high = (fit.fails, fit.fits) if fit.fewest_cards else (fit.fits, fit.fails)
    between = range(fit.low if low is None else low, fit.high + 1 if high is None else high)
    doubtful = (tried for tried in fit.probes if tried.is_doubtful and tried.value in between)
    if not (tried := min(doubtful, key=lambda each: each.value, default=None)):
        return ""
    return f"At {fit.parameter}={tried.value}, {tried.reason} {how_to_settle(tried.settled_by)}".rstrip()


def _fails(fit: Fit) -> str:
    is_idle = any(tried.no_work and tried.value == fit.fails for tried in fit.probes)
    return f"{fit.fails} {'does none of its work' if is_idle else 'runs out of memory'}"


def _largest(fit: Fit) -> str:
    name, where = fit.parameter, f"on {fit.gpu}" if fit.gpu.count else "within --max-memory"
    if not fit.settled:
        known = [f"{fit.fits} fits"] if fit.fits is not None else []
        known += [_fails(fit)] if fit.fails is not None else []
        bounds = f" Measured {where}: {' and '.join(known)}." if known else ""
        if doubt := _doubt(fit):
            return f"The largest {name} is unknown.{bounds} {doubt}"
        return f"The largest {name} is unknown, because a crash or a time-out says nothing about memory.{bounds}"
    if fit.largest is None:
        return f"No {name} was found to fit {where}: even {fit.low} runs out of memory."
    if fit.fails is None:
        return f"{name}={fit.largest}, the top of the range, fits {where}. Raise the range to find the limit."
    return f"The largest {name} that fits {where} is {fit.largest}: {_fails(fit)}."


def _fewest(fit: Fit) -> str:
    gpus = f"{fit.gpu.kind} {fit.gpu.card} GPUs"
    fails = f"{fit.fails} runs out of memory" if fit.fails else ""
    if fit.fewest:
        return f"The fewest {gpus} that fit is {fit.fewest}{f': {fails}' if fails else ''}."
    if not fit.settled and (doubt := _doubt(fit)):
        known = " and ".join(filter(None, [f"{fit.fits} fits" if fit.fits else "", fails]))
        return f"The fewest {gpus} that fit is unknown{f', though {known}' if known else ''}. {doubt}"
    if fit.fits:
        return f"The fewest {gpus} that fit is unknown, because a run on fewer timed out. {fit.fits} fits."
    if fit.unchanged:
        *lower, highest = fit.unchanged
        return (
            f"No number of {gpus} fits: {', '.join(map(str, lower))} and {highest} all run out of memory at the same "
            "request, with as much allocated. Nothing before it is sharded, as with DDP, or with a model that is moved "
            "to the GPU whole before it is wrapped. Shard it, take a smaller batch, or use a larger GPU."
        )
    if not fit.settled:
        known = f" {fails}, and every larger number that was tried failed." if fails else ""
        return f"The fewest {gpus} that fit is unknown: a crash or a time-out says nothing about memory.{known}"
    further = "The command has no {nodes}, so it got one node." if fit.one_node else "A count in --gpu sets that limit."
    return f"No number of {gpus} up to {fit.high} was found to fit. {further}"


def _caveat_on_gpus(fit: Fit) -> str:
    if not fit.fewest or fit.fewest == 1:
        return ""
    between = range((fit.fails or 0) + 1, fit.fewest)
    failed = sorted(tried.value for tried in fit.probes if tried.value in between)
    lines = [f"The program failed on {spans(failed)}, which says nothing about memory."] if failed else []
    lines.append("Only the counts above were run. Memory needn't fall with each added GPU, so run the one you rent.")
    return "\n".join(lines)


def _worst_rank(fit: Fit) -> Block:
    said = next((tried.worst_rank for tried in fit.probes if tried.value == fit.fits), "")
    return Group([said], f"At {fit.parameter}={fit.fits}:", indent=2) if said else ""


def _failure(fit: Fit) -> Group:
    parts: list[Block] = [
        Code(f"{fit.parameter}={tried.value}: {tried.error}")
        for tried in fit.probes
        if tried.error and (tried.fits is None or tried.value == fit.fails)
    ]
    failed = (tried for tried in fit.probes if tried.reason and tried.value == fit.fails)
    parts += [f"At {fit.parameter}={tried.value}, {tried.reason}" for tried in failed]
    if fit.oom:
        explained = oom_explanation.explanation(fit.oom, fit.gpu.kind)
        parts.append(Group([explained], f"At {fit.parameter}={fit.fails}:", indent=2))
    return Group(parts)


def _caveat(fit: Fit) -> str:
    if fit.fits is not None and fit.probes[0].fits is False:
        return f"But {fit.low} runs out of memory, so a smaller {fit.parameter} is not always safer."
    if not fit.settled or len(fit.probes) > fit.high - fit.low:
        return ""
    cause = "Fragmentation" if fit.gpu.count else "Noise in the host's memory"
    return (
        f"Only the {len(fit.probes)} values above were run. {cause} can make a smaller value fail, or a larger one fit."
    )
