"""Find which GPUs and drivers an environment's build of torch can use, without installing it.

`build_of` reads the CUDA version from the lock file, or from an installed torch's version.py. The table below then
gives the compute capabilities that this build has kernels for.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from memcases.environments.interpreters import inspect
from memcases.environments.locks import pins_here
from memcases.environments.venvs import resolved_lock
from memcases.runner.plan.environment_choice import ExistingEnvironment, LockedEnvironment, Source
from memcases.runner.plan.real_gpus import NvidiaDriver, RealGpu, Unsuitable

# From each CUDA version until the next row: the oldest capability that torch's x86-64 wheels have kernels for, and the
# newest major one. Source: torch.cuda.get_arch_list() of torch 2.0.1, of 2.1 to 2.6, of 2.8 and 2.10, and of 2.16.
# The row for 11.8 is the first CUDA that can compile for capability 9.
_KERNELS = {
    (11, 7): ((3, 7), 8),
    (11, 8): ((3, 7), 9),
    (12, 1): ((5, 0), 9),
    (12, 8): ((7, 0), 12),
    (13, 0): ((7, 5), 12),
}
_NEWEST_KNOWN = (13, 2)


@dataclass(frozen=True)
class Build:
    """A build of torch: its version, and the CUDA version that it was built for."""

    torch: str
    cuda: tuple[int, int]

    def require_driver(self, driver: NvidiaDriver) -> None:
        # Within a major version, CUDA runs on older drivers (NVIDIA's "minor version compatibility").
        if driver.cuda[0] < self.cuda[0]:
            raise Unsuitable(
                f"torch {self.torch} needs a driver for CUDA {self.cuda[0]}, and {driver.version} "
                f"stops at CUDA {driver.cuda[0]}.{driver.cuda[1]}"
            )

    def why_unusable(self, gpu: RealGpu) -> str | None:
        """Return a clause that says why this build can't use the GPU, or None if it can."""
        if self.cuda < min(_KERNELS):
            return None
        oldest, newest = _KERNELS[max(since for since in _KERNELS if since <= self.cuda)]
        too_new = gpu.capability[0] > newest and self.cuda <= _NEWEST_KNOWN
        if not too_new and gpu.capability >= oldest:
            return None
        major, minor = gpu.capability
        return f"is too {'new' if too_new else 'old'} for torch {self.torch}, which has no kernels for {major}.{minor}"


def build_of(source: Source) -> Build | None:
    """Return an environment's build of torch, or None if it has no torch or doesn't show its CUDA version."""
    if isinstance(source, ExistingEnvironment):
        return _installed(source)
    lock = source.lock if isinstance(source, LockedEnvironment) else resolved_lock(source.stack, source.preferring)
    python = source.python if isinstance(source, LockedEnvironment) else source.stack.python
    pinned = {re.sub(r"-cu\d+$", "", name): version for name, version in pins_here(lock, python).items()}
    if "torch" not in pinned:
        return None
    if "nvidia-cuda-runtime" in pinned:
        return Build(pinned["torch"], _major_minor(pinned["nvidia-cuda-runtime"]))
    # Before 1.13, and on torch's own index, a wheel may hold CUDA itself.
    if _major_minor(pinned["torch"]) < (1, 13) or "+cu" in pinned["torch"]:
        return None
    raise _without_cuda(pinned["torch"])


def _installed(source: ExistingEnvironment) -> Build | None:
    folder = inspect(source.path, dict(os.environ)).torch_folder
    if not folder or not (folder / "version.py").is_file():
        return None
    about = dict(re.findall(r"""^(\w+)\b[^=\n]*=\s*['"]([^'"]+)""", (folder / "version.py").read_text(), re.MULTILINE))
    version = about.get("__version__", "")
    if "cuda" not in about:
        raise _without_cuda(version)
    # A build from source has the kernels that its builder chose.
    return Build(version, _major_minor(about["cuda"])) if "+cu" in version else None


def _without_cuda(version: str) -> Unsuitable:
    return Unsuitable(f"torch {version} is built without CUDA here")


def _major_minor(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)
