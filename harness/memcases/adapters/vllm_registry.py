"""vLLM on virtual GPUs: it inspects a model's class in a fork, since a new Python would import all of vLLM again.

A real start caches the answer, which a trial run can't keep. If the fork fails, vLLM's own way is taken.
"""

from __future__ import annotations

import os
import pickle
from typing import Any, Callable

from memcases.adapters import when_imported
from memcases.patching import patches
from memcases.profiler.profiler import Profiler


@when_imported("vllm.model_executor.models.registry")
def _inspect_in_fork(registry: Any, profiler: Profiler) -> None:
    def in_fork_first(run_in_subprocess: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(inspect: Callable[[], Any]) -> Any:
            # CUDA can't be used in a fork of a process that has started it.
            answer = b"" if profiler.visible else _pickled_in_fork(inspect)
            return pickle.loads(answer) if answer else run_in_subprocess(inspect)

        return run

    if profiler.job.gpu == "virtual" and hasattr(registry, "_run_in_subprocess"):
        patches.wrap(registry, "_run_in_subprocess", in_fork_first)


def _pickled_in_fork(function: Callable[[], Any]) -> bytes:
    """Return the function's result, pickled, or nothing if it fails."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as answers:
        answer = answers.read()
    os.waitpid(child, 0)
    return answer
