"""Let `backward()` return only once autograd's threads have let go of the pass. This module imports torch.

A GPU's thread wakes the caller first, and drops the pass afterwards, with its results and its callbacks, such as
FSDP's, which hold the whole model. Our ops are so short that on a busy machine the thread may wait through many of
them, and measurements would depend on the machine's load.
"""

from __future__ import annotations

from time import sleep
from typing import Any, Callable

import torch

from memcases.patching import patches
from memcases.virtual_gpu.native.backend import Backend

_PAUSE_SECONDS, _MOST_PAUSES = 0.0001, 20_000


class _Engine(torch._C._ImperativeEngine):  # type: ignore[misc]  # (torch has no types here)
    """Autograd's engine, which also waits for each backward pass to be released."""

    backend: Backend
    after_pass: Callable[[], None]
    _is_waiting_futile = False

    def run_backward(self, *arguments: Any, **keywords: Any) -> Any:
        mark = self.backend.mark_pass()
        try:
            return super().run_backward(*arguments, **keywords)
        finally:
            self._wait_for(mark)
            self.backend.forget_pass(mark)
            self.after_pass()

    def _wait_for(self, mark: int) -> None:
        for _ in range(_MOST_PAUSES):
            if not self.backend.is_pass_held(mark) or self._is_waiting_futile:
                return
            sleep(_PAUSE_SECONDS)
        # Code that keeps a copy of the thread-local state for itself would do so in every pass.
        self._is_waiting_futile = True


def wait_for_passes(backend: Backend, after_pass: Callable[[], None]) -> None:
    engine = _Engine()
    engine.backend, engine.after_pass = backend, after_pass
    patches.replace(torch.autograd.Variable, "_execution_engine", engine)
