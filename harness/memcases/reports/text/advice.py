"""The text report of `memcases advise`: the memory that a program needs, the GPUs that fit, and the fixes tried."""

from __future__ import annotations

import textwrap

from memcases.reports.text import leaks, oom_explanation
from memcases.reports.text.run_summary import flagged, warned
from memcases.reports.text.tables import aligned
from memcases.results.advice import STOPPED_EARLY, Advice, GpuFit, TriedFix
from memcases.results.growth import GROWTH
from memcases.results.layout import Layout
from memcases.sizes import format_size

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
    measured = [each for each in advice.remedies if each.status in ("fits", "too-large", "unknown")]
    opening = (
        (_leak(advice), _required_memory(advice))
        if _leak_matters(advice)
        else (_required_memory(advice), _leak(advice))
    )
    parts = [*opening, _gpus(advice), _table(advice, measured)]
    parts += [_in_full(number, each) for number, each in enumerate(measured, 1) if each.helps]
    others = [each for each in advice.remedies if each not in measured]
    parts.append("\n".join(wrapped(f"{each.title}: {_VERDICTS[each.status]}. {each.note}") for each in others))
    assumed = (f"  - {statement}" for statement in advice.assumptions.values())
    parts += ["\n".join(["The GPU figures are virtual, and assume:", *assumed]), _conclusion(advice)]
    return "\n\n".join(filter(None, parts))


def in_brief(tried: TriedFix) -> str:
    """Return a fix's verdict in a few words, for progress lines and the table."""
    verdict = _VERDICTS[tried.status] + ("" if tried.helps or tried.status == "unproven" else ", and doesn't help")
    return flagged(verdict.replace("fits, and", "fits, but"), tried.warnings)


def _leak_matters(advice: Advice) -> bool:
    """Return whether the leak should lead the report. A program that ran to its end has shown all that it will keep."""
    was_stopped = "steps" in advice.assumptions
    return bool(advice.growth and (was_stopped or advice.growth.kept >= advice.need * _SLIGHT))


def _leak(advice: Advice) -> str:
    if not advice.growth:
        return ""
    lead = "Mend the memory leak first: a larger GPU or a smaller step only puts the end off."
    if not _leak_matters(advice):
        lead = "Its memory also grows, though it ends before that matters much. A longer run would need more."
    return f"{lead}\n{leaks.describe(advice.growth, 'virtual')}"


def _required_memory(advice: Advice) -> str:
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
    return warned(line, warnings) + ("\n" + wrapped(f"At the peak: {held}.") if advice.held else "")


def _gpus(advice: Advice) -> str:
    count = f"{advice.gpu.count} of each, " if advice.gpu.count > 1 else ""
    what = f"its first {advice.steps} steps" if advice.steps else "it"
    fitting = [_gpu(gpu) for gpu in advice.cards if gpu.fits]
    lines = [f"GPUs that fit {what} unchanged ({count}with their headroom): {', '.join(fitting)}."]
    if not fitting:
        lines = ["No listed GPU is known to fit it unchanged."]
    for note in dict.fromkeys(gpu.note for gpu in advice.cards if gpu.note):
        lines.append(f"{note} {', '.join(_gpu(gpu) for gpu in advice.cards if gpu.note == note)}.")
    return "\n".join(wrapped(line).replace("\xa0", " ") for line in lines)


def _gpu(gpu: GpuFit) -> str:
    return f"{gpu.name} ({format_size(gpu.headroom)})".replace(" ", "\xa0")


def _table(advice: Advice, measured: list[TriedFix]) -> str:
    rows = [("", "remedy", "virtual peak", "saves", "results", f"on the {advice.gpu.card}")]
    for number, each in enumerate(measured, 1):
        peak = each.peak_allocated or 0
        title = "combination" if each.parts else each.title
        results = "depends" if each.results == "depends" else "differ" if each.changes_results else "same"
        rows.append((str(number), title, format_size(peak), format_size(advice.need - peak), results, in_brief(each)))
    return aligned(rows) if measured else ""


def _in_full(number: int, tried: TriedFix) -> str:
    heading = f"{number}. {tried.title}: {format_size(tried.peak_allocated or 0)}, {_VERDICTS[tried.status]}"
    lines = [tried.change, wrapped(f"Cost: {tried.cost} {tried.note}"), *_results(tried)]
    return warned(heading, tried.warnings) + "\n" + textwrap.indent("\n".join(lines), "   ")


def _results(tried: TriedFix) -> list[str]:
    """Return the lines that say why the results differ, or what they depend on."""
    lead = "The results differ:" if tried.results == "differs" else "Whether the results stay the same depends on this:"
    reasons = (textwrap.indent(wrapped(f"- {reason}"), "  ") for reason in tried.reasons)
    return [lead, *reasons] if tried.reasons else []


def _conclusion(advice: Advice) -> str:
    fitting = [each for each in advice.remedies if each.fits]
    # Steps that advise chose never stand for the job: a fix that fits was then run to the end.
    steps = None if any(each.name == STOPPED_EARLY for each in advice.warnings) else advice.steps
    if advice.fits:
        return flagged(f"The first {steps} steps fit as they are." if steps else "It fits as it is.", advice.warnings)
    unknown = [f"Whether it fits unchanged is unknown: {advice.reason}"] if advice.verdict == "unknown" else []
    if not fitting:
        doubtful = [f"{each.title}. {each.note}" for each in advice.remedies if each.status == "unknown"]
        lead = "Nothing that was tried is known to fit." if advice.is_in_doubt else "Nothing that was tried fits."
        return "\n".join([lead, *(unknown or doubtful[:1])])
    here = next((each for each in fitting if each.cards == advice.gpu.count), fitting[0])
    answers = {"Best": fitting[0]} | ({} if here is fitting[0] else {"Best without more GPUs": here})
    when = f" in the first {steps} steps" if steps else ""
    best = [flagged(f"{lead}{when}: {_summary(each)}", each.warnings) for lead, each in answers.items()]
    return "\n".join([*unknown, *best])


def _summary(tried: TriedFix) -> str:
    caveat = {"differs": " It changes the results.", "depends": " It may change the results: see above."}
    peak = format_size(tried.peak_allocated or 0)
    return f"{tried.title}, with a virtual peak of {peak}.{caveat.get(tried.results or '', '')}"


def wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
