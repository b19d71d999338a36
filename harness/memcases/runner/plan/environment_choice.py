"""Decide where a run's Python and packages come from.

A `Source` is an existing interpreter, a case's lock file, or requirements that are resolved now. `source_of` picks one.
Nothing is installed until its `provide` is called, which returns the interpreter's path. Only virtual GPUs can do
without the `whole` stack.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from memcases.environments.locks import read_lock
from memcases.environments.pythons import installed_python
from memcases.environments.requirements import override
from memcases.environments.stack import Stack
from memcases.environments.venvs import locked_environment, resolved_environment
from memcases.errors import BadInput
from memcases.runner.plan.executables import find_program, python_of
from memcases.runner.plan.options import Options
from memcases.targets.case_folders import CaseFolder
from memcases.targets.target import Needs, Target, Workload

_VERSION = re.compile(r"\d+(\.\d+)*")


@dataclass(frozen=True)
class ExistingEnvironment:
    """An interpreter used as it is. Each source's `label` is the `stack` of its runs."""

    label: str
    path: Path

    def provide(self, *, whole: bool = False) -> Path:
        return self.path


@dataclass(frozen=True)
class LockedEnvironment:
    """An environment built from exact pins. `lock` is the text of a lock file, made for the requirements `named`."""

    label: str
    python: str
    lock: str
    named: Sequence[str] = field(default=(), compare=False)

    def provide(self, *, whole: bool = False) -> Path:
        return locked_environment(self.python, self.lock, f"the stack {self.label!r}", whole=whole, named=self.named)


@dataclass(frozen=True)
class ResolvedEnvironment:
    """An environment whose requirements are resolved now, keeping the pins of the lock `preferring` if it can."""

    label: str
    stack: Stack
    preferring: str = ""

    def provide(self, *, whole: bool = False) -> Path:
        return resolved_environment(self.stack, repr(self.label), self.preferring, whole=whole)


Source = ExistingEnvironment | LockedEnvironment | ResolvedEnvironment


def source_of(target: Target, workload: Workload, options: Options) -> Source:
    if case := target.as_case():
        return case_source(case, workload.variant.stack, options)
    if path := _interpreter_path(options):
        return ExistingEnvironment(str(options.python), path)
    needs = target.needs(workload.variant)
    if needs or asks_for_environment(options):
        return _built_for(Needs(["ipykernel"]) if target.is_notebook else needs or Needs(), options)
    return ExistingEnvironment("python", _default_python(workload.command))


def asks_for_environment(options: Options) -> bool:
    return bool(options.python or options.requirements)


def case_source(target: CaseFolder, name: str, options: Options) -> Source:
    """Return the environment that a case calls `name`, as changed by --python and --with."""
    if path := _interpreter_path(options):
        return ExistingEnvironment(f"{name} on {options.python}", path)
    stack = target.case.stacks[name]
    lock = read_lock(target.lock_file(name), stack)
    if not options.requirements and options.python in (None, stack.python):
        return LockedEnvironment(name, stack.python, lock, stack.requirements)
    changed = Stack(options.python or stack.python, override(stack.requirements, options.requirements))
    changes = [*([f"python {options.python}"] if options.python else []), *options.requirements]
    return ResolvedEnvironment(f"{name} with {', '.join(changes)}", changed, lock)


def _built_for(needs: Needs, options: Options) -> ResolvedEnvironment:
    requirements = override(needs.requirements, options.requirements)
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    python = options.python or ours
    if needs.pythons and not options.python and ours not in needs.pythons:
        python = next(filter(installed_python, needs.pythons), needs.pythons[0])
    return ResolvedEnvironment(", ".join([f"python {python}", *requirements]), Stack(python, requirements))


def _default_python(command: Sequence[str]) -> Path:
    search_path = os.environ.get("PATH", os.defpath)
    if command and (own := python_of(find_program(command[0], search_path), search_path)):
        return own
    return Path(shutil.which("python") or shutil.which("python3") or sys.executable)


def _interpreter_path(options: Options) -> Path | None:
    if options.python is None or _VERSION.fullmatch(options.python):
        return None
    if options.requirements:
        raise BadInput("--python PATH uses that interpreter as it is, so --with can't add to it. Use --python X.Y.")
    found = shutil.which(options.python) or shutil.which(f"{options.python}/bin/python")
    if not found:
        raise BadInput(f"there is no Python at {options.python}. Give its path, or a version such as 3.11.")
    # Don't resolve the path: an environment's interpreter is a symlink that leads out of the environment.
    return Path(found).absolute()
