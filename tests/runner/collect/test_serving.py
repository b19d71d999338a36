"""What becomes of vLLM's reports: its figures, and a lack of memory that another process hides behind its own error."""

from dataclasses import replace

import pytest

from memcases import GiB
from memcases.protocol.events import EngineFailed, EngineSized, EventWriter, Started
from memcases.reports.text.verdict import verdict_line
from memcases.results.run import EngineFailure, Gpu, Oom, Run, Serving
from memcases.runner.collect.event_log import EventLog
from memcases.runner.collect.serving import with_serving
from memcases.runner.collect.verdict import with_verdict

GPU = Gpu("virtual", "L4-24GB", 1, 24 * GiB)
COMPLETED = Run("command", "python", "completed", GPU, metrics={"gpu0.peak_allocated": GiB}, usable=[23 * GiB])
FAILED = replace(COMPLETED, outcome="error", error="RuntimeError: Engine core initialization failed.")
OOM = Oom(0, GiB, 23 * GiB, 23 * GiB, 0)
REFUSED = EngineFailed(EngineFailure("Lower the length.", "vLLM refuses to start."))


@pytest.fixture
def judged(tmp_path):
    """Return the run as it stands once each of these events has come from a process of its own."""

    def judge(run, *events, ooms=()):
        (file := tmp_path / "events").write_bytes(b"")
        for event in events:
            writer = EventWriter(file)
            writer.emit(Started(1, 0, ["python"], False))
            writer.emit(event)
        logs = EventLog(file)
        logs.catch_up()
        return with_verdict(with_serving(run, logs, ooms))

    return judge


def test_the_figures_are_those_of_the_fullest_worker(judged):
    run = judged(COMPLETED, EngineSized(Serving(7, 10, 64, 4.0)), EngineSized(Serving(8, 9, 48, 3.0)))
    assert (run.verdict, run.serving) == ("fits", Serving(8, 10, 48, 3.0))
    assert judged(COMPLETED).serving is None


def test_a_refusal_does_not_fit_whatever_error_the_server_ends_with(judged):
    assert (
        verdict_line(judged(FAILED, REFUSED))
        == "Does not fit on a virtual L4: vLLM refuses to start. Lower the length."
    )
    assert judged(FAILED).verdict == "unknown"
    assert judged(FAILED, REFUSED, ooms=[OOM]).oom == OOM


def test_a_workers_oom_is_the_runs(judged):
    run = judged(FAILED, EngineFailed(EngineFailure("Lower the share.")), ooms=[OOM])
    assert (run.verdict, run.oom, run.error) == ("does-not-fit", OOM, None)
    assert verdict_line(run).endswith("allocated. Lower the share.")


def test_a_program_that_swallows_a_refusal_is_not_said_to_fit(judged):
    run = judged(COMPLETED, REFUSED)
    assert (run.verdict, [warning.name for warning in run.warnings]) == ("unknown", ["failed-engine"])
