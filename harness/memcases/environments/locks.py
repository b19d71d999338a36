"""Write and read lock files, which pin and hash every package of a stack, for x86-64 and aarch64 alike."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from memcases import limits
from memcases.environments.flash_attention import resolver_option
from memcases.environments.pythons import find_python
from memcases.environments.requirements import parse_requirement
from memcases.environments.stack import Stack
from memcases.environments.uv import uv
from memcases.errors import BadInput


def resolve(stack: Stack, *, preferring: str = "", options: Sequence[str] = ()) -> str:
    """Pin `stack` for this machine, keeping the pins of the lock `preferring` wherever they still fit."""
    with tempfile.TemporaryDirectory(prefix="memcases-") as folder:
        wanted, pinned = Path(folder, "wanted.in"), Path(folder, "pinned.txt")
        wanted.write_text("".join(f"{parse_requirement(text)}\n" for text in stack.requirements), encoding="utf-8")
        pinned.write_text(preferring, encoding="utf-8")
        dated = [f"--exclude-newer={stack.as_of}T23:59:59Z"] if stack.as_of else []
        uv(
            *("pip", "compile", wanted, "--output-file", pinned, "--python", find_python(stack.python)),
            *("--quiet", "--no-header", "--no-annotate", *dated, *options),
            resolver_option(Path(folder)),
            purpose=f"resolve {' '.join(stack.requirements)} for Python {stack.python}",
        )
        return pinned.read_text(encoding="utf-8")


def make_lock(stack: Stack) -> str:
    """Return the text of a lock file for `stack`, with hashes, for every platform."""
    options = ("--universal", "--generate-hashes", f"--python-version={stack.python}")
    return _header(stack) + resolve(stack, options=options)


def read_lock(file: Path, stack: Stack) -> str:
    """Return the lock file's text. Raise `BadInput` if it is missing, or was made for other requirements."""
    fix = f"Run `memcases lock {file.parent.parent}`."
    if not file.exists():
        raise BadInput(f"the stack {file.stem!r} has no lock file at {file}. {fix}")
    text = limits.LOCK.read_text(file, errors="replace")
    if not text.startswith(_header(stack)):
        raise BadInput(f"{file} was locked for other requirements than case.py now gives. {fix}")
    return text


def pins(lock: str) -> dict[str, str]:
    """Return the version of each package in `lock`."""
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", lock, re.MULTILINE))


def pins_here(lock: str, python: str) -> dict[str, str]:
    """Return the version of each package that `lock` installs on this machine, for that version of Python."""
    from packaging.markers import Marker

    values = {"python_version": python, "python_full_version": f"{python}.0"}
    lines = re.findall(r"^([\w.-]+)==(\S+)(?: ; ([^\\\n]+))?", lock, re.MULTILINE)
    return {name: version for name, version, marker in lines if not marker or Marker(marker).evaluate(values)}


def without(lock: str, packages: Iterable[str]) -> str:
    """Return `lock` without these packages' pins and hashes."""
    for package in packages:
        lock = re.sub(rf"(?m)^{re.escape(package)}==(?:.*\\\n)*.*\n?", "", lock)
    return lock


def _header(stack: Stack) -> str:
    day = f", as of {stack.as_of}" if stack.as_of else ""
    return f"# Written by `memcases lock` for Python {stack.python}{day}: {', '.join(stack.requirements)}\n"
