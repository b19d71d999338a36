"""Bisecting over git commits (`--repo`): list them from a temporary clone, and build a wheel of each."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from packaging.utils import parse_wheel_filename

from memcases import limits, processes
from memcases.environments.cache import cached_folder, digest
from memcases.environments.package_index import without_credentials
from memcases.environments.pythons import PYTHONS, find_python
from memcases.environments.releases import list_releases
from memcases.environments.requirements import package_of
from memcases.environments.uv import Unavailable, uv
from memcases.errors import BadInput, CannotJudge
from memcases.progress import say
from memcases.results.bisection import short_hash

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# This matches git's short form of an ssh address, as in git@host:owner/name.
_SHORT_SSH = re.compile(r"(\w[\w.@-]*):(?!//|:)")
# A hook or `git bisect run` sets these, and they would point our commands at the user's own repository.
_REPOSITORY_VARIABLES = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|COMMON_DIR|NAMESPACE|PREFIX)")


@dataclass(frozen=True)
class Commit:
    """A commit, with the attributes that the search reads from a `PackageRelease`. `version` is its full hash."""

    version: str
    day: str
    subject: str
    yanked = False
    has_wheels = True
    pythons = frozenset(PYTHONS)
    size = 0

    @property
    def label(self) -> str:
        return short_hash(self.version)


class Clone:
    """A temporary bare clone. `address` is the repository's URL as a requirement names it, without credentials."""

    def __init__(self, folder: Path, address: str, package: str) -> None:
        self._folder, self.address, self._package = folder, address, package
        self._failures: dict[tuple[Commit, str], CannotJudge] = {}
        self._is_dated: dict[str, bool] = {}

    def history(self, first: str, last: str) -> tuple[list[Commit], str | None]:
        """Return the first-parent commits from `first` to `last`, and a note if they have to start elsewhere."""
        start, end = self._find(first, "--from"), self._find(last, "--to")
        if start == end:
            raise BadInput(f"--from {first} and --to {last} are the same commit. Name two.")
        if not (commits := self._log("--first-parent", "--reverse", f"{start}..{end}")):
            raise BadInput(f"--from {first} is later than --to {last}. Swap them: a search finds fixes as well.")
        parent = self._git("rev-parse", "--quiet", "--verify", f"{commits[0].version}^")
        if parent.status:
            raise BadInput(f"{first} and {last} share no history here. In a shallow clone, `git fetch --unshallow`.")
        (base,) = self._log("--max-count=1", parent.output.strip())
        note = f"{first} isn't among the first parents of {last}, so the search starts where they part, {base.label}."
        return [base, *commits], None if base.version == start else note

    def wheel(self, commit: Commit, python: str) -> Path:
        """Return the commit's wheel, building it if need be. One that doesn't build raises CannotJudge every time."""
        if failure := self._failures.get((commit, python)):
            raise failure
        try:
            folder = cached_folder(
                "wheels",
                digest(self._package, commit.version, python),
                lambda folder: self._build(commit, python, folder),
                label=f"{self._package} at {commit.label}, Python {python}",
                lasting=False,
            )
        except CannotJudge as error:
            self._failures[commit, python] = error
            raise
        return next(folder.glob("*.whl"))

    def _build(self, commit: Commit, python: str, folder: Path) -> None:
        say(f"Building {self._package} at {commit.label}")
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as tree:
            # A clone of a URL has no blobs, and fetches each commit's files only now.
            if (added := self._git("worktree", "add", "--quiet", "--force", "--detach", tree, commit.version)).status:
                raise Unavailable(f"can't check out {commit.label}: {_git_error(added)}")
            if (fetched := _git(Path(tree), "submodule", "update", "--init", "--recursive")).status:
                raise CannotJudge(f"can't fetch its submodules: {_git_error(fetched)}")
            tools = [f"--python={find_python(python)}"]
            if all(map(self._has_dates, _build_tools(Path(tree)))):
                tools.append(f"--exclude-newer={commit.day}T23:59:59Z")
            uv("build", "--quiet", "--wheel", "--no-sources", *tools, "--out-dir", folder, tree, purpose="build it")
        built = parse_wheel_filename(next(folder.glob("*.whl")).name)[0]
        if built != self._package:
            raise CannotJudge(f"it builds the package {built}, not {self._package}")

    def _has_dates(self, tool: str) -> bool:
        """Return whether the index dates a package's files. Under a date, uv takes one without to be unavailable."""
        if tool not in self._is_dated:
            releases = list_releases(tool)
            self._is_dated[tool] = not releases or any(release.day for release in releases)
            if not self._is_dated[tool]:
                say(f"The index gives no upload dates for {tool}, so commits are built with the newest tools")
        return self._is_dated[tool]

    def _find(self, ref: str, flag: str) -> str:
        """Return the hash that a ref names. A version number stands for its tag."""
        for name in (ref, f"v{ref}", f"{self._package}-{ref}", f"{self._package}-v{ref}"):
            found = self._git("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
            if not found.status and re.fullmatch(r"[0-9a-f]+", last := found.output.splitlines()[-1]):
                return last
        raise BadInput(f"{self.address} has no commit {ref!r}. Give {flag} a tag, a branch or a hash.")

    def _log(self, *arguments: str) -> list[Commit]:
        listed = self._git("log", "-z", "--no-show-signature", "--encoding=UTF-8", "--format=%H %ct %s", *arguments)
        if listed.status:
            raise CannotJudge(f"can't read the history of {self.address}: {_git_error(listed)}")
        fields = (entry.split(" ", 2) for entry in listed.output.split("\0") if entry)
        return [
            Commit(name, datetime.fromtimestamp(int(time), timezone.utc).date().isoformat(), subject)
            for name, time, subject in fields
        ]

    def _git(self, *arguments: str) -> processes.Finished:
        return _git(self._folder, f"--git-dir={self._folder}", *arguments)


@contextlib.contextmanager
def cloned(repository: str, package: str) -> Iterator[Clone]:
    """Yield a temporary clone. The repository isn't written to, and its uncommitted changes are ignored."""
    if not shutil.which("git"):
        raise CannotJudge("--repo needs git. Install it.")
    if repository and (path := Path(repository).expanduser()).exists():
        # Every ref comes along, so that origin/main means what it does there.
        source, address, options = str(path.resolve()), path.resolve().as_uri(), ["--mirror", "--shared"]
    elif re.match(r"\w[\w+]*://", repository) or _SHORT_SSH.match(repository):
        source, options = repository, ["--bare", "--filter=blob:none"]
        address = without_credentials(_SHORT_SSH.sub(r"ssh://\1/", source) if "://" not in source else source)
    else:
        raise BadInput(f"there is no repository at {repository!r}. Give --repo a clone's folder or a git URL.")
    with tempfile.TemporaryDirectory(prefix="memcases-") as scratch:
        say(f"Cloning {address}")
        if (made := _git(Path(scratch), "clone", "--quiet", *options, "--", source, "clone.git")).status:
            if "--shared" in options:
                raise BadInput(f"can't clone {repository}: {_git_error(made)}. Give --repo the top folder of a clone.")
            raise Unavailable(
                f"can't clone {address}: {_git_error(made)}. Check it, or clone it and give --repo its folder."
            )
        if "--shared" in options:
            _share_promisors(Path(source), Path(scratch, "clone.git"))
        yield Clone(Path(scratch, "clone.git"), address, package)


def _share_promisors(source: Path, clone: Path) -> None:
    """Let our clone of a partial clone fetch missing files from the remotes that promised them."""
    listed = _git(source, "config", "--local", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$")
    found = re.findall(r"(?m)^remote\.(.*)\.promisor true$|^extensions\.partialclone (.*)$", listed.output)
    for number, remote in enumerate(sorted({new or old for new, old in found})):
        url = _git(source, "remote", "get-url", "--", remote).output.strip()
        is_path = "://" not in url and not _SHORT_SSH.match(url)
        settings = {"url": str(source / url) if is_path else url, "promisor": "true", "partialclonefilter": "blob:none"}
        for name, value in settings.items():
            _git(clone, f"--git-dir={clone}", "config", f"remote.promisor-{number}.{name}", value)


def _build_tools(tree: Path) -> list[str]:
    """Return the packages that a source tree needs in order to be built, which by PEP 518 default to setuptools."""
    try:
        requirements = tomllib.loads(limits.CONFIG.read_text(tree / "pyproject.toml"))["build-system"]["requires"]
        return list(map(package_of, requirements))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, BadInput):
        return ["setuptools"]


def _git(folder: Path, *arguments: str) -> processes.Finished:
    inherited = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLES.fullmatch(name)}
    command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
    return processes.run(command, {**inherited, "GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}, cwd=folder)


def _git_error(finished: processes.Finished) -> str:
    reasons = re.findall(r"^(?:fatal|error): (.*)", finished.output, re.MULTILINE) or [finished.output]
    return f"git says: {without_credentials(' '.join(reasons[0].split())).rstrip('.')}"
