"""The options of a bisection (`Question`), and the versions or commits that it covers (`Scope`).

`scope_of` checks the options against the target and the package index, before anything is built.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from packaging.requirements import Requirement
from packaging.version import Version

from memcases.environments.package_index import indexes
from memcases.environments.releases import find_release, list_releases, parse_version, why_left_out
from memcases.environments.requirements import package_of, parse_requirement
from memcases.environments.stack import Stack
from memcases.errors import BadInput, CannotJudge
from memcases.runner.plan.flags import Flag, Size, Switch
from memcases.runner.plan.launches import Launch, plan
from memcases.runner.plan.options import Options
from memcases.searches.bisect.commits import Clone, cloned
from memcases.searches.bisect.pins import Revision
from memcases.sizes import MiB
from memcases.targets.catalog import find_target

FLOOR = 8 * MiB
FLOOR_PERCENT = 5.0


@dataclass(frozen=True)
class Question:
    """The options that `memcases bisect` has beyond those of `run`. Without a `target`, it measures a command."""

    target: str | None
    package: Annotated[str, Flag("--package", "NAME", "the package whose versions are searched")]
    first: Annotated[str, Flag("--from", "VERSION", "the earlier end; with --repo, a tag, a branch or a hash")]
    last: Annotated[str, Flag("--to", "VERSION", "the later end")]
    metric: Annotated[
        str | None, Flag("--metric", "NAME", "a metric of a run, or `outcome` (default: the case's, or host.retained)")
    ] = None
    scan: Annotated[
        bool, Switch("--scan", "measure every version, even yanked ones, to find a change that was undone")
    ] = False
    pre: Annotated[bool, Switch("--pre", "include pre-releases")] = False
    yanked: Annotated[bool, Switch("--yanked", "include yanked versions")] = False
    floor: Annotated[int, Size("--floor", "SIZE", "ignore smaller changes (default: 8MiB)")] = FLOOR
    floor_percent: Annotated[
        float, Flag("--floor-percent", "N", "ignore changes below this share of their larger side (default: 5)", float)
    ] = FLOOR_PERCENT
    fresh: Annotated[bool, Switch("--fresh", "measure again, even where an earlier search left figures")] = False
    repo: Annotated[str | None, Flag("--repo", "PATH_OR_URL", "search this git repository's commits, not versions")] = (
        None
    )


@dataclass(frozen=True)
class Scope:
    """What a search covers. `releases` run from end to end, and `left_out` has the omitted ones, with why."""

    launch: Launch
    package: Requirement
    metric: str
    releases: Sequence[Revision]
    left_out: dict[Version, str] = field(default_factory=dict)
    clone: Clone | None = None
    notes: Sequence[str] = ()


@contextlib.contextmanager
def scope_of(question: Question, options: Options) -> Iterator[Scope]:
    """Check the question and yield its scope. With `--repo`, the clone lasts until the block ends."""
    package = _parse_package(question.package)
    if question.floor < 0 or not 0 <= question.floor_percent < 100:
        raise BadInput("the floor can't be negative, and --floor-percent must be from 0 to below 100.")
    if question.repo is None:
        yield _scope_of_versions(question, package, options)
        return
    name = package_of(package.name)
    launch = _launch(question.target, name, options)
    with cloned(question.repo, name) as clone:
        commits, note = clone.history(question.first, question.last)
        yield Scope(launch, package, _metric(question, launch), commits, clone=clone, notes=[note] if note else [])


def _metric(question: Question, launch: Launch) -> str:
    return launch.target.metric if question.metric is None else question.metric


def _scope_of_versions(question: Question, package: Requirement, options: Options) -> Scope:
    name = package_of(package.name)
    first, last = parse_version(question.first, "--from"), parse_version(question.last, "--to")
    if first == last:
        raise BadInput(f"--from and --to are both {first}. Name two versions.")
    if first > last:
        raise BadInput(f"--from {first} is later than --to {last}. Swap them: a search finds fixes as well.")
    launch = _launch(question.target, f"{name}=={first}", options)
    if not (listed := list_releases(name)):
        where = " or ".join(map(str, indexes()))
        raise BadInput(f"there is no package {name} on {where}. Check its name: it is the one that pip installs.")
    ends = find_release(name, listed, first), find_release(name, listed, last)
    if ends[0].version >= ends[1].version:
        raise BadInput(f"--from {first} means {ends[0].version}, which isn't before {last}. Name it in full.")
    between = [release for release in listed if ends[0].version < release.version < ends[1].version]
    # A scan looks for a change that was undone, which may have lived only in a yanked version, as in numpy 2.4.0.
    yanked = question.yanked or question.scan
    reasons = {each.version: why_left_out(each, pre=question.pre, yanked=yanked) for each in between}
    releases = [ends[0], *(release for release in between if not reasons[release.version]), ends[1]]
    left_out = {version: reason for version, reason in reasons.items() if reason}
    return Scope(launch, package, _metric(question, launch), releases, left_out)


def _parse_package(text: str) -> Requirement:
    try:
        package = parse_requirement(text)
        if not (package.specifier or package.url or package.marker):
            return package
    except BadInput:
        pass
    raise BadInput(f"--package takes the name of a package, such as transformers, not {text!r}.")


def _launch(target: str | None, pin: str, options: Options) -> Launch:
    if options.python is not None:
        if not options.python.replace(".", "").isdigit():
            raise BadInput("a search builds an environment for each version, so --python takes X.Y, not a path.")
        Stack(options.python, ())  # This raises for a Python that isn't supported.
    if package_of(pin) in map(package_of, options.requirements):
        raise BadInput(f"--with holds {package_of(pin)} still, and --package moves it. Leave that --with out.")
    if len(set(options.variants)) > 1 or options.stack == "all":
        raise BadInput("a search follows one variant on one stack. Name one --variant, and no --stack all.")
    options = replace(options, requirements=[*options.requirements, pin], in_search=True)
    launch = plan(find_target(target, options.arguments), options)[0]
    if launch.machine.missing:
        raise CannotJudge(f"{launch.variant.name} can't run here: {launch.machine.missing}")
    return launch
