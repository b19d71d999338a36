"""Fingerprints of a workload's settings and files, so that a resumed search never reuses stale measurements.

Installed packages aren't covered here, since the journal stores each run under its environment. The workload's files
are found by scanning its code for imports and quoted paths, which are looked up in its import folders (`roots`).
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from memcases import limits
from memcases.environments.cache import digest
from memcases.runner.plan.launches import Launch
from memcases.sizes import MiB
from memcases.targets.commands import first_lines, is_python_code, mentions, modules_run
from memcases.version import VERSION

CODE = (".py", ".ipynb")
_TUNING_VARIABLE = re.compile(
    r"(PYTORCH|TORCH|CUDA|CUBLAS|MALLOC|GLIBC|LD|OMP|MKL|OPENBLAS|HF|TRANSFORMERS|TOKENIZERS)_|PYTHON|MEMCASES_WHOLE"
)
_IMPORTED = re.compile(r"\b(?:import|from)[ \t]+([\w., \t]+)")
_QUOTED_NAME = re.compile(r"""["'](\w+)["']""")
_SHELL_VARIABLE = re.compile(r"\$\{?(\w+)")
_MOST_FILES_IN_A_FOLDER = 2000
_LARGEST_READ = 4 * MiB


def settings_digest(launch: Launch, results: Path) -> str:
    """Return a digest of the options, the machine, and the variables that tune memory or that the code names."""
    words = {word for file in _files(launch, results) for word in _QUOTED_NAME.findall(_code(file))}
    words |= {name for text in mentions(_command_words(launch)) for name in _SHELL_VARIABLE.findall(text)}
    variables = {name: value for name, value in os.environ.items() if name in words or _TUNING_VARIABLE.match(name)}
    # The environment is the key of each run, and the other options that are blanked here can't change a measurement.
    options = replace(launch.options.in_turn(), python=None, requirements=(), strict=False, out=None)
    options = replace(options, log=None, output_to_stderr=True)
    return digest(
        *(VERSION, platform.uname(), launch.machine.describe(), str(launch.script), launch.variant.name),
        json.dumps([vars(options), launch.parameters], default=str, sort_keys=True),
        sorted({**variables, **launch.variant.environment}.items()),
    )


def file_stamps(launch: Launch, results: Path) -> dict[str, str]:
    """Return a digest by path of the workload, the local modules it imports, and the files they or the call name."""
    stamps = {}
    for file in _files(launch, results):
        with contextlib.suppress(OSError):
            status = file.stat()
            if file.suffix in CODE:
                stamps[str(file)] = digest(_code(file))
            elif status.st_size <= _LARGEST_READ:
                stamps[str(file)] = hashlib.sha256(file.read_bytes()).hexdigest()
            else:
                stamps[str(file)] = digest(status.st_size, status.st_mtime_ns)
    return stamps


def _files(launch: Launch, results: Path) -> set[Path]:
    results = results.resolve()
    given = [*launch.options.arguments, *map(str, launch.parameters.values())]
    if launch.script:
        roots, pending = [launch.script.resolve().parent], [launch.script.resolve()]
    else:
        roots, pending = _command_files(_command_words(launch), results)
    pending += [file for text in given for file in _files_named(text.rpartition("=")[2], roots, results)]
    if case := launch.target.as_case():
        pending += [file for file in _files_under(case.folder, results) if file.suffix != ".ipynb"]
    found: set[Path] = set()
    while pending:
        if (file := pending.pop()) in found:
            continue
        found.add(file)
        pending += _used_by(_code(file), roots, results)
    return found


def _command_words(launch: Launch) -> list[str]:
    """Return the command's words, and the path of its program too if that is a script on PATH."""
    program = shutil.which(launch.command[0]) if launch.command else None
    return [*launch.command, *([program] if program and first_lines(Path(program)) else [])]


def _command_files(words: Sequence[str], results: Path) -> tuple[list[Path], list[Path]]:
    """Return the folders that a command's Python processes import from, and the files that it names."""
    here, named = [Path.cwd().resolve()], mentions(words)
    scripts = [Path(text).resolve() for text in named if os.path.isfile(text) and is_python_code(Path(text))]  # noqa: PTH113
    roots = list(dict.fromkeys([*here, *(script.parent for script in scripts)]))
    files = [file for text in dict.fromkeys(named) for file in _files_named(text, here, results)]
    files += [file for module in modules_run(named) for file in _module_files(module.partition(".")[0], here, results)]
    # A word may be code itself, as the one after `-c` is.
    return roots, files + [file for word in words for file in _used_by(word, here, results)]


def _used_by(code: str, roots: Sequence[Path], results: Path) -> Iterator[Path]:
    for module in {word for names in _IMPORTED.findall(code) for word in re.findall(r"\w+", names)}:
        yield from _module_files(module, roots, results)
    for quoted in set(re.split(r"""["'\n]""", code)):
        yield from _files_named(quoted, roots, results)


def _module_files(name: str, roots: Sequence[Path], results: Path) -> Iterator[Path]:
    for home in roots:
        yield from filter(os.path.isfile, [home / f"{name}.py"])
        yield from (file for file in _files_under(home / name, results) if file.suffix == ".py")


def _files_named(text: str, roots: Sequence[Path], results: Path) -> Iterator[Path]:
    if not re.search(r"\w", text) or len(text) > 1000:
        return
    for base in dict.fromkeys([*roots, Path.cwd()]):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            path = (base / Path(text).expanduser()).resolve()
            if path.parts[1:2] in (("proc",), ("sys",), ("dev",)) or path == Path(tempfile.gettempdir()):
                continue
            if path.is_file():
                yield path
            elif not roots[0].is_relative_to(path):
                yield from _files_under(path, results)


def _files_under(folder: Path, results: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, folders, names in os.walk(folder):
            ignored = (results, results.parent, Path(parent, "__pycache__"))
            folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name) not in ignored)
            if Path(parent) != results:
                yield from filter(os.path.isfile, (Path(parent, name) for name in sorted(names) if name[0] != "."))

    return itertools.islice(walk(), _MOST_FILES_IN_A_FOLDER)


def _code(file: Path) -> str:
    """Return a Python file's code, or "" for another file. A notebook gives its cells' source, as its outputs vary."""
    if file.suffix not in CODE and not is_python_code(file):
        return ""
    try:
        text = (limits.NOTEBOOK if file.suffix == ".ipynb" else limits.SCRIPT).read_text(file, errors="replace")
    except OSError:
        return ""
    if file.suffix == ".ipynb":
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return "\n\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return text
