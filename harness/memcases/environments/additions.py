"""Install a package beside an environment, for a trial run that needs it. The environment itself isn't changed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path

from packaging.version import Version

from memcases.environments.cache import cached_folder, digest
from memcases.environments.releases import list_releases
from memcases.environments.uv import uv
from memcases.progress import say

PINS = "pins.txt"
# A package rarely declares the newest torch or transformers that it works with, or the oldest. So it is taken as it
# was this long after the later of the two came out.
_CATCHING_UP = timedelta(days=30)
# Until then bitsandbytes didn't declare SciPy, and PEFT had no `all-linear`.
_EARLIEST = date(2024, 2, 15)
# hqq would otherwise compile a kernel that its KV cache doesn't use.
_WITHOUT_NVCC = {"DISABLE_CUDA": "1"}


def added_package(package: str, python: Path) -> Path:
    """Return a folder for the end of `sys.path`, with the package and what else it needs. Its file PINS lists them.

    No installed package gets another version. Raises CannotJudge if that can't be done.
    """
    listed = uv("pip", "list", "--quiet", "--format=freeze", "--python", python, purpose=f"list {python}'s packages")
    installed = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)$", listed))

    def build(folder: Path) -> None:
        say(f"    Installing {package} in memcases' cache, to try it (only this once)")
        held, purpose = folder / "held.txt", f"install {package} beside your packages"
        held.write_text("".join(f"{name}=={version}\n" for name, version in installed.items()), encoding="utf-8")
        install: list[str | Path] = ["pip", "install", "--python", python]
        choosing = [*install, "--dry-run", "--constraint", held, *_as_of(package, installed), package]
        pins = re.findall(r"(?m)^ \+ (\S+==\S+)", uv(*choosing, purpose=purpose, variables=_WITHOUT_NVCC))
        if pins:
            uv(*install, "--target", folder, "--no-deps", *pins, purpose=purpose, variables=_WITHOUT_NVCC)
        (folder / PINS).write_text("".join(f"{pin}\n" for pin in pins), encoding="utf-8")

    name = f"{package}-{digest(installed, str(python.resolve()))}"
    return cached_folder("additions", name, build, label=f"{package}, for advise", lasting=False)


def _as_of(package: str, installed: Mapping[str, str]) -> list[str]:
    """Return uv's option for the package of the environment's day, if the index has dates."""
    days = [
        release.day
        for name in ("torch", "transformers")
        if name in installed
        for release in list_releases(name)
        if release.day and release.version.base_version == Version(installed[name]).base_version
    ]
    if not days:
        return []
    return [f"--exclude-newer-package={package}={max(date.fromisoformat(max(days)) + _CATCHING_UP, _EARLIEST)}"]
