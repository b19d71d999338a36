"""Interactive memory timelines, for one run or for two on the same axes. plotly.js draws them in the browser.

`explorable` returns HTML that carries each plot as JSON, which templates/timelines.js hands to plotly. The legend and
the chosen point's description are plain HTML, so that a finger and a keyboard reach them. A page needs `POLICY` as its
Content-Security-Policy, `SCRIPTS` in its head, and the files of `script_files()` beside it.
"""

from __future__ import annotations

import bisect
import html
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from markupsafe import Markup

from memcases.protocol.metrics import place_name
from memcases.reports.plots import run_plots
from memcases.reports.text import oom_explanation
from memcases.results.layout import BlockInfo, Origin
from memcases.results.run import Run
from memcases.sizes import format_size

# Only the site's own files run, and they can reach nothing. Browsers differ on whether a local file is 'self'.
POLICY = (
    "default-src 'none'; script-src 'self' file:; style-src 'self' file: 'unsafe-inline'; "
    "img-src 'self' file: data: blob:"
)
SCRIPTS = Markup('<script defer src="plotly.min.js"></script>\n<script defer src="timelines.js"></script>')

# For each run: its allocated memory, and its reserved memory.
_COLOURS = [("#2A8FD0", "rgba(86, 180, 233, 0.3)"), ("#D98C00", "rgba(230, 159, 0, 0.18)")]
_GREY = "#888888"
_FIGURE = Markup(
    '<figure class="timeline"><figcaption>{title}</figcaption><div class="keys">{keys}</div>'
    '<div data-figure="{figure}" data-peak="{peak}" tabindex="0" role="application" '
    'aria-label="{title}. The arrow keys step through its points."></div>'
    '<div class="moves"><button value="peak">Peak</button><button value="in">Zoom in</button>'
    '<button value="out">Whole run</button><small>Point, tap or use the arrow keys to read.</small></div>'
    "<output>{reading}</output></figure>"
)
_KEY = Markup('<button aria-pressed="true"><i style="background: {}"></i>{}</button>')

_Json = dict[str, Any]


def script_files() -> dict[str, bytes]:
    from plotly.offline import get_plotlyjs

    ours = resources.files("memcases.reports.site") / "templates" / "timelines.js"
    return {"plotly.min.js": get_plotlyjs().encode(), "timelines.js": ours.read_bytes()}


def explorable(runs: Sequence[Run], labels: Sequence[str] = ()) -> Markup:
    """Return a plot for each GPU and one for the host, of one run or two. `labels` tell two runs apart."""
    named = list(zip(runs, [f"{label}: " for label in labels] or [""] * len(runs), _COLOURS, strict=False))
    panels = [{panel.device: panel for panel in run_plots.gpu_panels(run)} for run in runs]
    parts = []
    for device in sorted({device for each in panels for device in each}):
        drawn = [(*entry, each[device]) for entry, each in zip(named, panels, strict=True) if device in each]
        title = "; ".join(dict.fromkeys(panel.title for *_, panel in drawn))
        parts.append(_plot(title, *_gpu_figure(drawn)))
    if any(len(each) < len(run_plots.used_gpus(run)) for run, each in zip(runs, panels, strict=True)):
        parts.append(Markup('<p class="note">Of the GPUs that ran, these are the highest that differ.</p>'))
    shared = [f"{label}{run.assumptions['shared-card']}" for run, label, _ in named if "shared-card" in run.assumptions]
    parts += map(Markup('<p class="note">{}</p>').format, shared)
    if sampled := [entry for entry in named if len(entry[0].timeline.get(place_name(None), ())) > 1]:
        host = _plot("host memory above the baseline, sampled", *_host_figure(sampled))
        parts.append(Markup("<details><summary>Host memory</summary>{}</details>").format(host) if parts else host)
    return Markup("\n").join(parts)


def _plot(title: str, traces: list[_Json], layout: _Json) -> Markup:
    """Return one plot, which opens on its peak. A trace's `meta` has its name, and its points' descriptions."""
    keys = [_KEY.format(each.get("fillcolor") or each["line"]["color"], each["meta"]["name"]) for each in traces]
    readable = (number for number, each in enumerate(traces) if each["meta"]["is_measured"])
    points = ((number, at) for number in readable for at in range(len(traces[number]["y"])))
    number, at = max(points, key=lambda point: traces[point[0]]["y"][point[1]])
    return _FIGURE.format(
        title=title,
        keys=Markup().join(keys),
        figure=json.dumps({"data": traces, "layout": layout}, separators=(",", ":")),
        peak=json.dumps([number, at]),
        reading=traces[number]["meta"]["readings"][at],
    )


def _gpu_figure(drawn: Sequence[tuple[Run, str, tuple[str, str], run_plots.Panel]]) -> tuple[list[_Json], _Json]:
    unit, name = run_plots.unit_for(max(_highest(panel) for *_, panel in drawn))
    traces: list[_Json] = []
    limits = {}
    for run, label, (strong, pale), panel in drawn:
        steps, allocated, reserved = zip(*panel.points, strict=True)
        fill = {"fill": "tozeroy", "fillcolor": pale}
        traces.append(_series(f"{label}reserved", steps, reserved, unit, {"width": 0, "shape": "hv"}) | fill)
        line = {"color": strong, "width": 1.5, "shape": "hv"}
        traces.append(_series(f"{label}allocated", steps, allocated, unit, line, _readings(run, label, panel)))
        if oom := panel.oom:
            refusal = [f"{label}Out of memory: {format_size(oom.requested)} refused", *_made_by(oom.origin)]
            span, line = [oom.allocated, oom.allocated + oom.requested], {"color": run_plots.RED, "width": 4}
            traces.append(_series(f"{label}refused", [steps[-1]] * 2, span, unit, line, [refusal] * 2))
            traces[-1]["meta"]["is_measured"] = False
        if _highest(panel) > run.gpu.total / 4:
            limits[run.gpu.total] = f"the GPU's {format_size(run.gpu.total)}"
    end = max(panel.points[-1][0] for *_, panel in drawn)
    for total, gpu in limits.items():
        line = {"color": _GREY, "width": 1, "dash": "dot"}
        traces.append(_series(gpu, [0, end], [total] * 2, unit, line))
    return traces, _layout(traces, "allocations on the GPU so far", name, drawn[0][3].starts)


def _highest(panel: run_plots.Panel) -> float:
    wanted = panel.oom.allocated + panel.oom.requested if panel.oom else 0
    return max(wanted, *(reserved for _, _, reserved in panel.points))


def _host_figure(sampled: Sequence[tuple[Run, str, tuple[str, str]]]) -> tuple[list[_Json], _Json]:
    series = [run.timeline[place_name(None)] for run, *_ in sampled]
    unit, name = run_plots.unit_for(max(point[2] for points in series for point in points))
    traces = []
    for (run, label, (strong, _)), points in zip(sampled, series, strict=True):
        times, own, family = zip(*points, strict=True)
        starts = [(phase.start, phase.name) for phase in run.phases]
        readings = [
            [f"{label}{format_size(rss)} RSS, {time:.2f} s in", *_phase_at(starts, time)]
            for time, rss in zip(times, own, strict=True)
        ]
        traces.append(_series(f"{label}RSS", times, own, unit, {"color": strong, "width": 1.5}, readings))
        if len(run.processes) > 1:
            readings = [[f"{label}{format_size(rss)} with children"] for rss in family]
            line = {"color": strong, "width": 1, "dash": "dash"}
            traces.append(_series(f"{label}with children", times, family, unit, line, readings))
    starts = [(phase.start, phase.name) for phase in sampled[0][0].phases]
    return traces, _layout(traces, "seconds", name, starts)


def _series(
    name: str,
    across: Sequence[float],
    sizes: Sequence[float],
    unit: int,
    line: _Json,
    readings: Sequence[Sequence[str]] = (),
) -> _Json:
    meta = {"name": name, "readings": ["\n".join(lines) for lines in readings], "is_measured": bool(readings)}
    return {"x": across, "y": [round(size / unit, 5) for size in sizes], "mode": "lines", "line": line, "meta": meta}


def _layout(traces: list[_Json], across: str, unit: str, starts: Sequence[tuple[float, str]]) -> _Json:
    """Return plotly's layout for `traces`, with room above for the phases' names. style.css colours its text."""
    end = max(max(trace["x"]) for trace in traces)
    heights = [height for trace in traces for height in trace["y"]]
    marked = run_plots.wide_phases(starts, end)
    rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": _GREY, "width": 0.5}}
    name = {"yref": "paper", "y": 1, "xanchor": "left", "showarrow": False}
    grid = {"gridcolor": "rgba(136, 136, 136, 0.25)", "zerolinecolor": _GREY}
    return {
        "height": 260,
        "margin": {"l": 50, "r": 12, "t": 8, "b": 40},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "xaxis": {"title": {"text": across}, "range": [0, 1.01 * end or 1], "showgrid": False, "zeroline": False},
        "yaxis": grid | {"title": {"text": unit}, "range": [min(0, *heights), 1.15 * max(heights) or 1]},
        "showlegend": False,
        "hovermode": False,
        "shapes": [rule | {"x0": start, "x1": start} for start, _ in marked],
        # plotly reads tags, links among them, in every text that it draws.
        "annotations": [name | {"x": start, "text": html.escape(phase, quote=False)} for start, phase in marked],
    }


def _readings(run: Run, label: str, panel: run_plots.Panel) -> list[list[str]]:
    """Return each point's description. One that covers many allocations names the one that took memory highest."""
    firsts = [int(point[0]) for point in panel.points]
    charted = run.timeline_tensors.get(place_name(panel.device), [])
    behind = {bisect.bisect_right(firsts, number) - 1: (number, each.block) for each in charted for number in each.at}
    readings = []
    for at, (first, allocated, reserved) in enumerate(panel.points):
        lines = [f"{label}{format_size(allocated)} allocated, {format_size(reserved)} reserved ({run.gpu.kind})"]
        number, block = behind.get(at, (int(first), None))
        if at + 1 == len(firsts):
            lines.append("at the end of the run")
        elif block:
            count = firsts[at + 1] - firsts[at]
            lines += _tensor(block, f"allocation {number:,}" + (f", the highest of {count:,}" if count > 1 else ""))
        else:
            lines.append(f"allocation {number:,}, whose tensor wasn't recorded")
        readings.append([*lines, *_phase_at(panel.starts, number - 1)])
    return readings


def _tensor(block: BlockInfo, which: str) -> list[str]:
    return [f"{format_size(block.size)} of {oom_explanation.tensor(block)}", *_made_by(block.origin or Origin()), which]


def _made_by(origin: Origin) -> list[str]:
    return [
        *filter(None, [oom_explanation.asker(origin).removeprefix(",").strip()]),
        *oom_explanation.code_lines(origin),
    ]


def _phase_at(starts: Sequence[tuple[float, str]], position: float) -> list[str]:
    begun = [name for start, name in starts if start <= position]
    return [f"last phase to begin: {begun[-1]}"] if begun else []
