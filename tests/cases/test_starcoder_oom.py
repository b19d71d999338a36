import json

import pytest

from memcases import GiB, MiB

CASE = ("run", "starcoder-oom", "--gpu", "4xV100-32GB", "--max-memory", "2GiB")


def test_6068_tokens_give_the_reports_figures_and_their_explanation(memcases, tmp_path):
    finished = memcases(*CASE, "--variant", "6068-tokens")
    assert finished.returncode == 0, finished.stdout
    oom = json.loads((tmp_path / "results" / "starcoder-oom" / "result.json").read_text())["runs"][0]["oom"]
    figures = [oom[name] / GiB for name in ("requested", "allocated", "reserved")]
    assert (oom["device"], figures) == (0, pytest.approx([6.59, 23.14, 28.32], abs=0.01))
    for words in ("virtual GPU 0", "transformer.h.0.attn.attn_dropout", "workload.py:", "4.94 GiB", "fragmentation"):
        assert words in finished.stdout


def test_another_length_gives_its_own_figures_unjudged(memcases):
    finished = memcases(*CASE, "--variant", "as-reported", "-p", "prompt_tokens=7000", "--json")
    (run,) = json.loads(finished.stdout)["runs"]
    assert (finished.returncode, run["expectations"]) == (0, [])
    assert "cublas, cudnn" in run["assumptions"]["small-install"]
    assert 0 <= run["oom"]["requested"] - 48 * 7000**2 * 4 < 2 * MiB


def test_on_gpus_large_enough_the_case_fails_with_expected_and_measured(memcases):
    finished = memcases("run", "starcoder-oom", "--variant", "as-reported", "--gpu", "4xA100-80GB")
    assert finished.returncode == 1
    assert "FAILS  outcome is completed on a virtual GPU; expected oom (the report)" in finished.stdout
