"""What earlier code wrote opens whole.

`stored/` was written by commit c7bf6c9: a case by its `new` and `lock`, and results by its `run`, `fit` and `bisect`.
Never regenerate or edit those files.
"""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from tests.reports.test_report import Page, contains

from memcases import load_result
from memcases.results.folders import gather
from memcases.results.store import EARLIER

STORED = Path(__file__).with_name("stored")


def stored(name):
    return json.loads((STORED / "results" / name).read_text())


@pytest.fixture(autouse=True)
def copied(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def test_every_field_of_a_result_a_fit_and_a_bisection_is_loaded(tmp_path):
    found = {each.target: each for each in gather([tmp_path / "results"])}
    (run,) = found["train"].runs
    assert all([run.oom.layout.segments, run.peaks["gpu0"].held, run.retention["load"].cycles, run.timeline])
    for target in ("train", "own-case"):
        assert contains([asdict(run) for run in found[target].runs], stored(f"{target}/result.json")["runs"])
    assert contains(found["train"].fit.as_json(), stored("train/fit.json"))
    assert contains(found["keep"].bisection.as_json(), stored("keep/bisect.json"))


def test_a_report_shows_them_all_and_changes_none(memcases, tmp_path):
    finished = memcases("report")
    assert finished.returncode == 0, finished.stderr
    pages = {name: Page(tmp_path / "site" / f"{name}.html").text for name in ("train", "keep", "own-case")}
    assert "8.00 GiB of virtual GPU 0, for addmm in Linear" in pages["train"]
    assert "32.0 MiB held by Holder" in pages["train"]
    assert "The largest batch that fits on virtual 1xT4-16GB is 1" in pages["train"]
    assert "six 1.15.0 -> 1.16.0: host retained goes up by 40.0 MiB" in pages["keep"]
    assert "host garbage in the phase 'use' is 64.0 MiB" in pages["own-case"]
    for file in STORED.glob("results/*/*"):
        assert (tmp_path / file.relative_to(STORED)).read_bytes() == file.read_bytes()


def test_a_run_of_another_stack_is_added_beside_the_stored_one(memcases, tmp_path):
    (tmp_path / "train.py").touch()
    assert memcases("run", "train.py", "--gpu", "none", "--python", sys.executable).returncode == 0
    old, new = json.loads((tmp_path / "results" / "train" / "result.json").read_text())["runs"]
    assert ([old], new["outcome"]) == (stored("train/result.json")["runs"], "completed")


def test_a_stored_case_runs_on_its_locks_and_the_runs_that_it_replaces_are_kept(memcases, tmp_path):
    finished = memcases("run", "own-case", "--notebook")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    folder, before = tmp_path / "results" / "own-case", stored("own-case/result.json")["runs"]
    verdicts = [[verdict.holds for verdict in run.expectations] for run in load_result(folder).runs]
    assert verdicts == [[True, True], [True, True]]
    kept = [run for file in (folder / EARLIER).iterdir() for run in json.loads(file.read_text())["runs"]]
    assert sorted(kept, key=lambda run: run["variant"]) == before
