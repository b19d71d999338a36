"""Stop the run, with the line and the reason, where it needs what the virtual GPU doesn't model.

Adapters use this for libraries that may be imported before torch is, so it doesn't import torch.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NoReturn

from memcases.errors import Unmodelled
from memcases.patching import cuda
from memcases.profiler import call_sites

NEEDS_HOST_CODE = (
    "That takes its own host code, which runs only on a CUDA build of torch with the wheel nvidia-cuda-runtime beside "
    "it, as from --with torch."
)
HOW_TO_GET_FLASH = (
    "Add --with flash-attn, which needs no nvcc. That builds a new environment, so give the program's other packages "
    "a --with too, and no --python PATH."
)

_Assume = Callable[[str, str], None]


def stop(assume: _Assume, reason: str) -> NoReturn:
    """Raise Unmodelled with the current line. Also record an assumption, in case the program catches even this."""
    message = f"{call_sites.here()}: {reason}"
    assume("unmodelled", f"The virtual GPU refused something, at {message}")
    raise Unmodelled(message)


def refusal(assume: _Assume, what: str, advice: str) -> Callable[..., NoReturn]:
    """Return a function that stops the run, to put in place of one that isn't modelled."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        stop(assume, f"the virtual GPU doesn't model {what}. {advice}")

    return refuse


def missing_hooks(module: Any, *paths: str) -> list[str]:
    """Return the attributes that a module lacks. The last part of a path may give alternatives: `Class.new|old`."""

    def has(path: str) -> bool:
        *owners, names = path.split(".")
        owner = functools.reduce(lambda owner, name: getattr(owner, name, None), owners, module)
        return owner is not None and any(name in dir(owner) for name in names.split("|"))

    return [path.partition("|")[0] for path in paths if not has(path)]


def moved_hooks(assume: _Assume, library: str, missing: list[str], advice: str) -> Callable[..., NoReturn]:
    """Return a function that stops the run, for a version of a library that lacks the attributes that we patch."""
    return refusal(assume, f"{library}, which has no {' or '.join(missing)}", f"{advice}.")


def refuse_unmodelled(torch: Any, assume: _Assume) -> None:
    """Make the parts of torch.cuda that aren't modelled stop the run."""
    refuse_sharing = refusal(
        assume,
        "sharing a CUDA tensor between processes",
        "Send tensor.cpu(), or make the tensor in the process that uses it.",
    )
    cuda.replace_sharing(torch, refuse_sharing)
