"""The report of `memcases advise`: the memory that a program needs, the GPUs that fit, and the fixes tried."""

from __future__ import annotations

from memcases.reports.text import leaks, oom_explanation
from memcases.reports.text.blocks import Answer, Block, Bullets, Code, Group, Table, Text, Tone, plain
from memcases.reports.text.run_summary import flagged, warned
from memcases.results.advice import STOPPED_EARLY, Advice, GpuFit, TriedFix
from memcases.results.effort import Effort
from memcases.results.growth import GROWTH
from memcases.results.layout import Layout
from memcases.sizes import MiB, format_size

_WIDTH = 116
# A whole run's leak is slight if it is below this share of the required memory.
_SLIGHT = 0.05
_VERDICTS = {
    "fits": "fits",
    "too-large": "doesn't fit",
    "unknown": "unknown",
    "unproven": "unproven",
    "does-not-apply": "doesn't apply",
}


def describe_advice(advice: Advice) -> str:
    return plain(advice_report(advice))


def advice_report(advice: Advice) -> Group:
    measured = [each for each in advice.remedies if each.status in ("fits", "too-large", "unknown")]
    opening = (
        (_leak(advice), _required_memory(advice))
        if _leak_matters(advice)
        else (_required_memory(advice), _leak(advice))
    )
    parts: list[Block] = [*opening, _gpus(advice), _table(advice, measured)]
    parts += [_in_full(number, each) for number, each in enumerate(measured, 1) if each.helps]
    others = [each for each in advice.remedies if each not in measured]
    parts.append(Group([Text(f"{each.title}: {_VERDICTS[each.status]}. {each.note}", _WIDTH) for each in others]))
    assumed = Bullets("The GPU figures are virtual, and assume:", list(advice.assumptions.values()), is_folded=True)
    return Group([*parts, assumed, Group(_conclusion(advice))], is_spaced=True)


def in_brief(tried: TriedFix) -> str:
    """Return a fix's verdict in a few words, for progress lines and the table."""
    verdict = _VERDICTS[tried.status] + ("" if tried.helps or tried.status == "unproven" else ", and doesn't help")
    return flagged(verdict.replace("fits, and", "fits, but"), tried.warnings)


def describe_cost(after: Effort | None, before: Effort | None) -> str:
    """Return a fix's effort as ratios to the program's own."""
    if not (after and before and before.bytes_moved):
        return "It wasn't measured."
    ratios = [f"{after.flops / before.flops:.2f} times the FLOPs"] if after.flops and before.flops else []
    ratios.append(f"{after.bytes_moved / before.bytes_moved:.2f} times the bytes moved in GPU memory")
    said = f"{' and '.join(ratios)}."
    if abs(after.bytes_sent - before.bytes_sent) >= MiB:
        said += f" It sends {format_size(after.bytes_sent)} between devices, not {format_size(before.bytes_sent)}."
    if uncounted := sorted({*after.uncounted, *before.uncounted}):
        said += f" The kernels of {' and '.join(uncounted)} aren't counted."
    return said


def _leak_matters(advice: Advice) -> bool:
    """Return whether the leak should lead the report. A program that ran to its end has shown all that it will keep."""
    was_stopped = "steps" in advice.assumptions
    return bool(advice.growth and (was_stopped or advice.growth.kept >= advice.need * _SLIGHT))


def _leak(advice: Advice) -> Block:
    if not advice.growth:
        return ""
    lead: Block = "Its memory also grows, though it ends before that matters much. A longer run would need more."
    if _leak_matters(advice):
        lead = Answer("Mend the memory leak first: a larger GPU or a smaller step only puts the end off.", "bad")
    return Group([lead, leaks.leak_report(advice.growth, "virtual")])


def _required_memory(advice: Advice) -> Block:
    where = " on its fullest GPU" if advice.gpu.count > 1 else ""
    when = f" in its first {advice.steps} steps" if advice.steps else ""
    gap = format_size(abs(advice.usable - advice.need))
    if advice.fits:
        verdict = f"it fits, with {gap} to spare"
    elif advice.verdict == "unknown":
        verdict = f"{gap} is {'left' if advice.need <= advice.usable else 'lacking'}, but whether it fits is unknown"
    elif advice.need > advice.usable:
        verdict = f"it doesn't fit, by {gap}"
    elif advice.growth and advice.growth.runs_out_at_step and _leak_matters(advice):
        verdict = "it will run out"
    else:
        verdict = f"it doesn't fit, although {gap} is left: that goes in holes (fragmentation)"
    line = f"{advice.target} needs {format_size(advice.need)}{where}{when}."
    line += f" Torch can use {format_size(advice.usable)} of a virtual {advice.gpu.card}, so {verdict}."
    held = oom_explanation.held(Layout(advice.held, of_activations=advice.of_activations))
    warnings = [each for each in advice.warnings if each.name != GROWTH]
    tone: Tone = "good" if advice.fits else "doubt" if advice.verdict == "unknown" else "bad"
    return Group([Answer(warned(line, warnings), tone), Text(f"At the peak: {held}.", _WIDTH) if advice.held else ""])


def _gpus(advice: Advice) -> Group:
    count = f"{advice.gpu.count} of each, " if advice.gpu.count > 1 else ""
    what = f"its first {advice.steps} steps" if advice.steps else "it"
    fitting = [_gpu(gpu) for gpu in advice.cards if gpu.fits]
    lines = [f"GPUs that fit {what} unchanged ({count}with their headroom): {', '.join(fitting)}."]
    if not fitting:
        lines = ["No listed GPU is known to fit it unchanged."]
    for note in dict.fromkeys(gpu.note for gpu in advice.cards if gpu.note):
        lines.append(f"{note} {', '.join(_gpu(gpu) for gpu in advice.cards if gpu.note == note)}.")
    return Group([Text(line, _WIDTH) for line in lines])


def _gpu(gpu: GpuFit) -> str:
    return f"{gpu.name} ({format_size(gpu.headroom)})".replace(" ", "\xa0")


def _table(advice: Advice, measured: list[TriedFix]) -> Block:
    rows = [("", "remedy", "virtual peak", "saves", "results", f"on the {advice.gpu.card}")]
    for number, each in enumerate(measured, 1):
        peak = each.peak_allocated or 0
        title = "combination" if each.parts else each.title
        results = "depends" if each.results == "depends" else "differ" if each.changes_results else "same"
        rows.append((str(number), title, format_size(peak), format_size(advice.need - peak), results, in_brief(each)))
    return Table(rows) if measured else ""


def _in_full(number: int, tried: TriedFix) -> Group:
    heading = f"{number}. {tried.title}: {format_size(tried.peak_allocated or 0)}, {_VERDICTS[tried.status]}"
    lead = "The results differ:" if tried.results == "differs" else "Whether the results stay the same depends on this:"
    cost, reasons = Text(f"Cost: {tried.cost} {tried.note}", _WIDTH), Bullets(lead, tried.reasons, _WIDTH)
    return Group([Code(tried.change), cost, reasons], warned(heading, tried.warnings), indent=3)


def _conclusion(advice: Advice) -> list[Block]:
    fitting = [each for each in advice.remedies if each.fits]
    # Steps that advise chose never stand for the job: a fix that fits was then run to the end.
    steps = None if any(each.name == STOPPED_EARLY for each in advice.warnings) else advice.steps
    if advice.fits:
        fits = f"The first {steps} steps fit as they are." if steps else "It fits as it is."
        return [Answer(flagged(fits, advice.warnings), "good")]
    unknown = [f"Whether it fits unchanged is unknown: {advice.reason}"] if advice.verdict == "unknown" else []
    if not fitting:
        doubtful = [f"{each.title}. {each.note}" for each in advice.remedies if each.status == "unknown"]
        lead = "Nothing that was tried is known to fit." if advice.is_in_doubt else "Nothing that was tried fits."
        return [Answer(lead, "doubt" if advice.is_in_doubt else "bad"), *(unknown or doubtful[:1])]
    when = f" in the first {steps} steps" if steps else ""
    return [*unknown, Answer(flagged(f"Best{when}: {_summary(fitting[0])}", fitting[0].warnings), "good")]


def _summary(tried: TriedFix) -> str:
    caveat = {"differs": " It changes the results.", "depends": " It may change the results: see above."}
    peak = format_size(tried.peak_allocated or 0)
    return f"{tried.title}, with a virtual peak of {peak}.{caveat.get(tried.results or '', '')}"
