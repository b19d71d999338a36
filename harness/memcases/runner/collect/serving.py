"""What a run says of vLLM: its weights and KV cache, and whether its engine failed for lack of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memcases.protocol.events import EngineFailed, EngineSized
from memcases.results.run import Oom, Run, RunWarning, Serving
from memcases.runner.collect.event_log import EventLog


def with_serving(run: Run, logs: EventLog, ooms: Sequence[Oom]) -> Run:
    """Return the run with `serving`, and with the outcome that its engine's failure gives it, if there was one."""
    if sized := [event.serving for log in logs if (event := log.last(EngineSized))]:
        serving = Serving(
            weights=max(each.weights for each in sized),
            kv_cache=max(each.kv_cache for each in sized),
            kv_cache_tokens=min(each.kv_cache_tokens for each in sized),
            concurrency=min(each.concurrency for each in sized),
        )
        run = replace(run, serving=serving)
    failure = next((event.failure for _, event in logs.each(EngineFailed)), None)
    if not failure or run.outcome == "timeout":
        return run
    if run.outcome == "completed":
        said = f"{failure.refusal or 'vLLM ran out of memory.'} The program went on, perhaps without that work."
        return replace(run, warnings=[*run.warnings, RunWarning("failed-engine", f"{said} {failure.remedy}")])
    if failure.refusal:
        # A search's GPUs go on past an OOM, so vLLM can come to its check with weights that don't fit.
        return replace(run, outcome="oom", oom=next(iter(ooms), None), error=failure.refusal, engine_failure=failure)
    oom = run.oom or next(reversed(ooms), None)
    return replace(run, outcome="oom", oom=oom, error=None if oom else run.error, engine_failure=failure)
