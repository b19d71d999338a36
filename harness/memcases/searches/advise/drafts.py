"""`Program`, what the first run showed of the user's program, and `Draft`, the edits that fixes make to it.

A draft never touches the user's files. Its edited code, Trainer settings and environment variables go into another
trial run, and `Draft.change` describes them for the user to apply.
"""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from memcases.hardware import GpuSpec
from memcases.protocol.trials import Forward, Model, Pipeline, Place, ProgramSurvey, Rewrite, TrainerSettings
from memcases.searches.advise.evidence import Equivalence, Evidence
from memcases.searches.advise.source_edits import Inapplicable, SourceFile

_CELL = re.compile(r"/ipykernel_\d+/\d+\.py$")


class Applied(NamedTuple):
    """A fix's title as it was made, and what it does to the results."""

    title: str
    verdict: Equivalence


@dataclass(frozen=True)
class Program:
    """The unchanged program, as its first run showed it. `ranks` is 0 unless it is distributed."""

    survey: ProgramSurvey
    gpus: GpuSpec
    steps: int
    ranks: int
    is_notebook: bool
    # Returns the audit's findings. The first call makes the audit run.
    evidence: Callable[[], Evidence]
    # The bytes in each memory category (role) at its peak, and the versions of its installed packages.
    held: Mapping[str, int]
    versions: Mapping[str, str]

    @property
    def trains(self) -> bool:
        return self.survey.passes > 0

    @property
    def trainer(self) -> TrainerSettings | None:
        return self.survey.trainer if self.survey.forwards else None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that a user gives in one place: the Trainer's, and all that are parsed along with them."""
        if not self.trainer:
            return {}
        return {**({} if self.trainer.source == "code" else self.survey.parsed), **self.trainer.values}

    @property
    def pipeline(self) -> Pipeline:
        if not self.survey.pipeline:
            raise Inapplicable("The program loads no pipeline of diffusers'.")
        return self.survey.pipeline

    @property
    def has_bfloat16(self) -> bool:
        return self.gpus.card.capability >= (8, 0)

    @property
    def forwards(self) -> list[Forward]:
        """The model calls that a backward pass went through, or all of them if there is none."""
        if not self.survey.forwards:
            raise Inapplicable("The program calls no nn.Module that has parameters.")
        return [each for each in self.survey.forwards if each.trained] or self.survey.forwards

    @property
    def models(self) -> list[Model]:
        """The models that `forwards` call, the largest first."""
        found = (self.survey.models[number] for number in dict.fromkeys(each.model for each in self.forwards))
        return sorted(found, key=lambda model: -model.size)

    def pretrained_model(self) -> Model:
        if self.models[0].pretrained is None or self.survey.pipeline:
            raise Inapplicable("It is for a model of transformers'.")
        return self.models[0]

    def require_training(self) -> None:
        if not self.trains:
            raise Inapplicable("The program makes no backward pass.")


@dataclass(frozen=True)
class Binding:
    """The assignment after which the user's code knows a model as `name`."""

    source: SourceFile
    statement: ast.Assign | ast.AnnAssign
    name: str


@dataclass
class Draft:
    """The changes that one or more fixes make to a program."""

    program: Program
    # Overrides of `Program.settings`.
    trainer: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # The number of GPUs to run on, if that changes.
    gpus: int | None = None
    # Whether the program is newly distributed.
    start_ranks: bool = False
    # Whether the change keeps the outputs of a model's calls, to concatenate them.
    gathers: bool = False
    # Whether it is meant to train fewer weights, and to keep tensors on the host.
    freezes: bool = False
    offloads: bool = False
    # The packages that it needs and the environment lacks.
    packages: list[str] = field(default_factory=list)
    _sources: dict[str, SourceFile] = field(default_factory=dict)

    def require(self, *packages: str) -> None:
        self.packages += [each for each in packages if each not in (*self.program.versions, *self.packages)]

    def set_first(self, **settings: Any) -> bool:
        """Change the first of these settings that the program has, and return whether it has any."""
        name = next((each for each in settings if each in self.program.settings), None)
        self.trainer.update({name: settings[name]} if name else {})
        return bool(name)

    def source(self, file: str) -> SourceFile:
        if file not in self._sources:
            text = self.program.survey.texts.get(file)
            if not text:
                raise Inapplicable(f"The code of {Path(file).name} can't be read.")
            self._sources[file] = SourceFile(_label(file, text), text)
        return self._sources[file]

    def call(self, stack: list[Place], *names: str) -> tuple[SourceFile, ast.Call] | None:
        """Return the innermost call in the stack to something with one of these names, and its file."""
        for place in stack:
            source = self.source(place.file)
            if call := source.call(place.line, *names):
                return source, call
        return None

    def binding(self, model: Model) -> Binding:
        """Return the innermost assignment around the model's construction to a name that it was later known by."""
        for place in model.made:
            source = self.source(place.file)
            if _binding_at(source, place.line, model):
                source.separate(place.line)
                if found := _binding_at(source, place.line, model):
                    return found
        raise Inapplicable(f"Your code gives the {model.kind} no name where it is made, so there is no line to change.")

    def commit(self) -> None:
        for source in self._sources.values():
            source.commit()

    def rewrites(self) -> list[Rewrite]:
        changed = {file: source for file, source in self._sources.items() if any(source.changes())}
        return [Rewrite(file, source.before, source.text) for file, source in changed.items()]

    def in_original(self, text: str) -> str:
        """Return a message from a run of the edited code, with the line numbers of the user's own files."""
        return self._renumbered(text, SourceFile.original_line)

    def in_edited(self, place: str) -> str:
        return self._renumbered(place, SourceFile.edited_line)

    def _renumbered(self, text: str, number: Callable[[SourceFile, int], int]) -> str:
        sources = {Path(file).name: source for file, source in self._sources.items()}

        def moved(match: re.Match[str]) -> str:
            return f"{match[1]}:{number(sources[match[1]], int(match[2]))}" if match[1] in sources else match[0]

        return re.sub(r"([\w.-]+\.py):(\d+)", moved, text)

    def change(self) -> str:
        """Return the instructions for making these changes by hand, except for packages and the number of GPUs."""
        parts = [change for source in self._sources.values() for change in source.changes()]
        parts += [f"export {name}={shlex.quote(value)}" for name, value in self.environment.items()]
        if self.trainer and (settings := self.program.trainer):
            if settings.source == "flags":
                words = (word for name, value in self.trainer.items() for word in (f"--{name}", str(value)))
                parts.append(f"Add to its arguments: {shlex.join(words)}")
            elif settings.source == "file":
                lines = (f"{name}: {json.dumps(value)}" for name, value in self.trainer.items())
                parts += ["Set in its YAML or JSON file:", *lines]
            else:
                keywords = ", ".join(f"{name}={value!r}" for name, value in self.trainer.items())
                parts.append(f"Set in its {settings.kind}: {keywords}")
        return "\n".join(parts)


def _binding_at(source: SourceFile, line: int, model: Model) -> Binding | None:
    path = source.path(line, lambda each: isinstance(each, ast.Assign | ast.AnnAssign))
    if path and isinstance(statement := path[-1].statement, ast.Assign | ast.AnnAssign):
        for target in _targets(statement):
            names = [name for name in model.names if f"{name}.".startswith(f"{target}.")]
            if names or not model.names:
                return Binding(source, statement, min(names or [target], key=len))
    return None


def _targets(statement: ast.Assign | ast.AnnAssign) -> Iterator[str]:
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        yield from map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target])


def _label(file: str, text: str) -> str:
    if _CELL.search(file):
        return f"the cell that begins `{text.strip().splitlines()[0][:40]}`"
    path = Path(file).resolve()
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
