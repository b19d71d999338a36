"""Lightning Fabric: under `--no-weights`, let its lazy loading, which litgpt uses, do without the file."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from memcases.adapters import when_imported
from memcases.checkpoints.missing_files import stand_in_for
from memcases.profiler.profiler import Profiler


@when_imported("lightning.fabric.utilities.load")
@when_imported("lightning_fabric.utilities.load")
def _load_missing_files(module: ModuleType, profiler: Profiler) -> None:
    if profiler.job.no_weights and (load := vars(module).get("_lazy_load")):

        def lazy_load(filename: Any, *arguments: Any, **keywords: Any) -> Any:
            # It reads each tensor to the host, wherever that was saved from.
            return stand_in_for(profiler, filename, "cpu") or load(filename, *arguments, **keywords)

        vars(module)["_lazy_load"] = lazy_load
