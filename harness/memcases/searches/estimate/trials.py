"""Run a model's script with some settings on some virtual GPUs, and search for its largest batch or length."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from memcases.hardware import GpuSpec
from memcases.progress import say
from memcases.protocol import roles
from memcases.protocol.trials import Trial
from memcases.reports.text.verdict import VERDICTS
from memcases.results.estimate import Largest
from memcases.results.run import Run, Verdict
from memcases.runner.plan.flags import as_words
from memcases.runner.plan.options import Options
from memcases.searches.advise.attempts import Attempt, attempt
from memcases.searches.estimate.scripts import script_text
from memcases.searches.estimate.settings import MOST_ROWS, Settings, with_defaults
from memcases.searches.fit.answers import as_if_uncaught
from memcases.searches.fit.largest_search import Answer, Bracket, search_near
from memcases.searches.fit.varied_value import VariedRange, find_largest, first_launch
from memcases.sizes import format_size
from memcases.targets.models import Model
from memcases.targets.scripts import Script

# Lengths are searched in steps of this many tokens, and up to this many if the config has no limit.
LENGTH_STEP, _LONGEST = 128, 1 << 17


@dataclass(frozen=True)
class Tried:
    """One script, and its run on GPUs that note their first OOM and then have no limit."""

    asked: Settings
    # The same, with their defaults.
    settings: Settings
    gpus: GpuSpec
    script: Script
    options: Options
    attempt: Attempt

    @property
    def run(self) -> Run:
        """The run as it would end on GPUs with their limit. One that the host stopped says nothing about those."""
        run = self.attempt.run
        return as_if_uncaught(replace(run, outcome="error") if run.outcome == "oom" and not run.oom else run)

    @property
    def verdict(self) -> Verdict:
        return self.run.verdict or "unknown"

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def need(self) -> int | None:
        return None if self.attempt.failure() else self.attempt.peak

    @property
    def size(self) -> int:
        """About how much room a GPU must have. This only chooses which GPUs are worth a run."""
        return self.attempt.peak

    @property
    def lacks_memory(self) -> bool:
        """Whether it ran to its end, and doesn't fit or is unknown only for want of room."""
        found = self.attempt
        depends_on_routing = any(each.name == "uneven-routing" for each in found.warnings)
        is_about_room = found.needs_less or depends_on_routing or found.verdict_with_room == "fits"
        return bool(self.need) and not self.fits and is_about_room

    def held(self, *categories: str) -> int:
        return sum(self.attempt.held.get(each, 0) for each in categories)


_Tried = TypeVar("_Tried", bound=Tried)


class Trials:
    """Makes the runs of one model. Their scripts are written in the temporary `folder`."""

    def __init__(self, model: Model, options: Options, folder: Path) -> None:
        self.model, self._options, self._folder = model, options, folder

    def run(self, asked: Settings, gpus: GpuSpec) -> Tried:
        return self._run(Tried, asked, gpus)

    def _run(self, kind: type[_Tried], asked: Settings, gpus: GpuSpec) -> _Tried:
        settings = with_defaults(asked, self.model, gpus)
        script = Script(Path(tempfile.mkdtemp(dir=self._folder), f"{settings.task}.py"))
        script.file.write_text(script_text(self.model, settings, gpus.count, self._options.requirements), "utf-8")
        # All ranks run the same code on the same shapes, and rank 0 has the largest shards.
        ranks = gpus.count if settings.parallel else None
        options = replace(self._options, gpu=str(gpus), ranks=ranks, live_ranks="0", no_weights=True)
        say(f"Running {' '.join(as_words(asked))} on a virtual {gpus}")
        found = attempt(replace(first_launch(script, options), trial=Trial()))
        tried = kind(asked, settings, gpus, script, options, found)
        need = tried.need
        say(f"    {found.failure() if need is None else f'needs {format_size(need)}: {VERDICTS[tried.verdict]}'}")
        return tried

    def largest(self, base: Tried, setting: str) -> Largest:
        """Search for the largest `setting`, "batch" or "length": above that of `base` if it fits, or else below."""
        own, fits = getattr(base.settings, setting), base.fits
        step, most = (1, MOST_ROWS) if setting == "batch" else (LENGTH_STEP, self.model.context or _LONGEST)
        least = 1 if setting == "batch" else (base.settings.new_tokens or 0) // step + 1
        low, high = (own // step + 1, most // step) if fits else (least, (own - 1) // step)
        # This only chooses where the search starts.
        fixed = base.held(roles.PARAMETERS, roles.OPTIMIZER_STATE)
        scale = (base.attempt.usable - fixed) / max(base.attempt.peak - fixed, 1)

        def in_steps(probe: Callable[[int], Answer]) -> Bracket:
            found = search_near(int(own * scale) // step, low, high, lambda steps: probe(steps * step))
            return Bracket(found.fits and found.fits * step, found.fails and found.fails * step, found.settled)

        known = Largest(
            setting, own if fits else None, own if base.attempt.needs_less else None, base.verdict != "unknown"
        )
        if low > high:
            return known
        options = replace(base.options, arguments=[f"--{setting}", f"{{{setting}}}"])
        fit = find_largest(base.script, options, VariedRange(setting, low * step, high * step), in_steps)
        is_settled = fit.settled and (known.settled or fit.fails is not None)
        return Largest(setting, fit.fits or known.fits, fit.fails or known.fails, is_settled)
