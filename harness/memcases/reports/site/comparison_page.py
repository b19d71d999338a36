"""The HTML page for `memcases compare`: two runs side by side in one file, with its scripts and styles inside it."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence

from markupsafe import Markup

from memcases.reports.site import bars, timelines
from memcases.reports.site.names import glossary
from memcases.reports.site.pages import page_templates
from memcases.reports.site.prose import Prose
from memcases.reports.text import comparison, run_summary
from memcases.results.comparison import Comparison
from memcases.results.run import Run

# Every such page begins with this, which marks a file as safe to overwrite.
BEGINNING = b"<!doctype html>\n<!-- memcases compare -->"
_MOST_LINES = 50


def comparison_page(found: Comparison, runs: Sequence[Run]) -> str:
    scripts = timelines.script_files().values()
    digests = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(each).digest()).decode()}'" for each in scripts)
    policy = f"default-src 'none'; script-src {digests}; style-src 'unsafe-inline'; img-src data: blob:"
    template = page_templates().get_template("comparison.html")
    inline = [Markup(script.decode()) for script in scripts]
    page = template.render(
        found=found,
        report=comparison.comparison_report(found, _MOST_LINES),
        chart=bars.peaks_compared(runs, ["A", "B"]),
        plots=timelines.explorable(runs, ["A", "B"]),
        assumptions=run_summary.every_assumption_of(runs),
        prose=Prose(glossary=glossary(runs, [run.gpu for run in runs])),
        policy=policy,
        scripts=inline,
    )
    return page.encode(errors="replace").decode()
