"""Explain a change that a bisection found: what else differs, what caused it, and how to reproduce it.

Each version gets the dependencies of its own day, so the two sides of a change may differ in other packages too.
`blame` tells the causes apart by swapping only the searched package between their environments.
"""

from __future__ import annotations

import importlib.metadata
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from memcases.environments.cache import borrowing
from memcases.environments.locks import pins
from memcases.environments.package_index import without_credentials
from memcases.environments.requirements import package_of
from memcases.progress import muted, say
from memcases.results.bisection import Cause, Difference, Swap
from memcases.runner.plan.environment_choice import LockedEnvironment
from memcases.runner.plan.flags import as_words
from memcases.runner.plan.launches import Launch
from memcases.runner.plan.options import Options
from memcases.searches.bisect.pins import Pinner, Revision
from memcases.searches.bisect.question import Question
from memcases.searches.bisect.sampler import Sample, Sampler
from memcases.searches.bisect.search import RUNS_TO_TRUST, Threshold

# One side of a change: a version or commit, and its runs.
Side = tuple[Revision, Sample]

_REPOSITORY_URL = re.compile(
    r"https?://(github\.com|gitlab\.com|codeberg\.org|bitbucket\.org)/(?!sponsors/)[\w.-]+/[\w.-]+"
)


def differences(package: str, before: LockedEnvironment, after: LockedEnvironment) -> list[Difference]:
    """Return the differences between two environments, Python included, other than `package` itself."""
    old, new = ({"python": side.python, **pins(side.lock)} for side in (before, after))
    names = [name for name in {**old, **new} if name != package and old.get(name) != new.get(name)]
    return [Difference(name, old.get(name), new.get(name)) for name in names]


def blame(
    before: Side, after: Side, pinner: Pinner, sampler: Sampler, threshold: Threshold
) -> tuple[Cause, list[Swap]]:
    """Return whether the package or the rest of its environment caused the change, and the swaps that show it.

    The later version is run in the earlier one's environment. Unless that blames the package, the reverse is run too.
    """
    swaps: list[Swap] = []
    causes: list[Cause] = []
    for (guest, moved), (host, stayed) in ((after, before), (before, after)):
        assert stayed.source
        say(f"Checking the cause: {pinner.name} {guest.label} with everything else as for {host.label}")
        sample = Sample()
        cause: Cause = "unknown"
        while cause != "package" and not sample.skipped and len(sample.values) < RUNS_TO_TRUST:
            sampler.sample(sample, partial(pinner.swapped, stayed.source, guest))
            cause = _cause(sample.values, moved.values, stayed.values, threshold)
        value = round(median(sample.values)) if sample.values else None
        swaps.append(Swap(str(guest.version), str(host.version), value, sample.skipped))
        causes += [cause] if cause != "unknown" else []
        if cause == "package":
            break
    return ("together" if len(set(causes)) > 1 else causes[0] if causes else "unknown"), swaps


def _cause(swapped: Sequence[int], moved: Sequence[int], stayed: Sequence[int], threshold: Threshold) -> Cause:
    """Return the cause, by whether the swapped run measures like its version's side or its environment's side."""
    if not swapped:
        return "unknown"
    if threshold.separates(swapped, moved) and threshold.separates(swapped, stayed):
        return "together"
    value = median(swapped)
    return "package" if abs(value - median(moved)) < abs(value - median(stayed)) else "others"


def command(target: str | None, launch: Launch, side: Side, pinner: Pinner) -> str:
    """Return the `memcases run` command that measures one side again."""
    release, source = side[0], side[1].source
    assert source
    # These come last, since they are long and are all that differs between the sides.
    stack = Options(
        python=source.python, requirements=[pinner.portable_requirement(release), *_other_pins(source, pinner)]
    )
    return _command_line("run", target, launch, as_words(stack))


def commit_command(question: Question, launch: Launch, held: Sequence[str], before: Side, after: Side) -> str:
    """Return the `memcases bisect` command that narrows two versions down to a commit."""
    assert after[1].source
    repository = _repository(package_of(question.package), after[1].source, launch) or "PATH_OR_URL"
    further = replace(question, first=before[0].label, last=after[0].label, repo=repository)
    further = replace(further, scan=False, pre=False, yanked=False, fresh=False)
    stack = Options(python=after[1].source.python, requirements=held, out=launch.folder / "commit")
    return _command_line("bisect", question.target, launch, [*as_words(further), *as_words(stack)])


def _repository(package: str, source: LockedEnvironment, launch: Launch) -> str | None:
    """Return the URL of the package's source repository, if its metadata has one."""
    with borrowing(), muted():
        python = source.provide(whole=launch.needs_whole_stack)
        folders = [str(each) for each in python.parents[1].glob("lib/*/site-packages")]
        for installed in importlib.metadata.distributions(name=package, path=folders):
            links = [link for key in ("Project-URL", "Home-page") for link in installed.metadata.get_all(key, [])]
            links.sort(key=lambda link: not link.lower().startswith(("source", "repo", "code")))
            return next((found[0] for found in map(_REPOSITORY_URL.search, links) if found), None)
    return None


def _command_line(name: str, target: str | None, launch: Launch, more: Sequence[str]) -> str:
    options = replace(launch.options.in_turn(), python=None, requirements=(), out=None)
    if launch.target.as_case():
        options = replace(options, stack=launch.variant.stack, variants=[launch.variant.name])
    words = ["memcases", name, *([] if target is None else [_not_a_flag(target)]), *as_words(options), *more]
    return shlex.join([*words, *(["--", *options.arguments] if options.arguments else [])])


def _not_a_flag(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _other_pins(source: LockedEnvironment, pinner: Pinner) -> list[str]:
    """Return the other packages' pins, except those that `run` finds anyway: a case's own, and torch's CUDA ones."""
    own, pinned = pins(pinner.case_lock), pins(source.lock)
    lines = [line for line in source.lock.splitlines() if line[:1].isalnum()]
    by_name = {package_of(line): without_credentials(line) for line in lines}
    implied = {name for name in pinned if own.get(name) == pinned[name]}
    implied |= {name for name in pinned if name.startswith("nvidia-") and "-cu" in name and "torch" in pinned}
    return [line for name, line in by_name.items() if name not in implied and name != pinner.name]
