"""`fit` pays for start-up once, and gives what fresh processes give."""

import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memcases.searches.fit.largest_search import next_probes, search

START = """
    import argparse, os, random, subprocess, sys, threading
    import torch

    print("starting up", file=sys.stderr)
    random.seed(1)
    model = torch.nn.Linear(4096, 4096).cuda()
"""
WORK = """
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int)
    rows = 8192 * parser.parse_args().rows + random.randrange(1000)
    model(torch.ones(rows, 4096, device="cuda")).square().sum().backward()
"""


@pytest.fixture
def fit(memcases, reported_python, tmp_path):
    """The result gets `starts`: how often the program began."""

    def find(before="", after="", *options, work=WORK):
        (tmp_path / "train.py").write_text("".join(map(textwrap.dedent, (START, before, work, after))))
        words = "--vary", "rows=1:5", "--gpu", "2GB@7.5", "--python", reported_python, "--timeout", 120, "--json"
        finished = memcases("fit", "train.py", *words, *options, "--", "--rows={rows}")
        assert finished.returncode == 0, finished.stderr
        return {**json.loads(finished.stdout), "starts": finished.stderr.count("starting up"), "said": finished.stderr}

    return find


def on_gpus(found):
    return [
        (each["value"], each["outcome"], {name: size for name, size in each["metrics"].items() if "gpu" in name})
        for each in found["probes"]
    ]


def forked(found):
    return {each["forked"] for each in found["probes"]}


def test_forks_give_fresh_runs_figures_to_the_byte_with_any_number_of_jobs(fit, tmp_path):
    (tmp_path / "sizes").write_text("7\n900\n300\n100\n500\n")
    # A fork must find the file where it was, and be able to use the host's threads again.
    before = "sizes = open('sizes', 'rb', buffering=0)\ntorch.ones(2000, 2000).exp()\n"
    after = "torch.ones(2000, 2000).exp()\nkept = torch.ones(int(sizes.readline()), 1000, device='cuda')\n"
    fresh, quick = fit(before, after, "--max-memory", "20GiB"), fit(before, after)
    assert (forked(fresh), fresh["starts"]) == ({False}, len(fresh["probes"]))
    # The second start checks the answer.
    assert (forked(quick), quick["starts"]) == ({True}, 2)
    assert on_gpus(quick) == on_gpus(fresh) == on_gpus(fit(before, after, "--jobs", 2))
    assert (quick["largest"], quick["oom"]["requested"]) == (fresh["largest"], fresh["oom"]["requested"])
    assert "host figures may not be" in quick["assumptions"]["forked"]
    assert "forked" not in fresh["assumptions"]


def test_an_import_that_reads_the_value_gets_each(fit, tmp_path):
    (tmp_path / "settings.py").write_text("import sys\nROWS = int(' '.join(sys.argv).rpartition('=')[2])")
    found = fit(work="from settings import ROWS\ntorch.ones(ROWS << 27, device='cuda')")
    assert (found["largest"], forked(found)) == (3, {True})


@pytest.mark.parametrize(
    "before",
    [
        "threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "child = subprocess.Popen(['sleep', '60'])",
        "model(torch.ones(1, 4096, device='cuda')).sum().backward()",
    ],
    ids=["thread", "child", "backward"],
)
def test_what_a_fork_would_lack_means_fresh_processes(fit, before):
    found = fit(before)
    assert (forked(found), found["starts"]) == ({False}, len(found["probes"]))


def test_no_run_finds_a_checkpoint_of_the_one_before(fit):
    found = fit(
        work="""
        rows = int(sys.argv[1].partition("=")[2])
        if not os.path.exists("last.pt"):
            torch.save(model.state_dict(), "last.pt")
            torch.ones(rows << 27, device="cuda")
        """
    )
    assert found["largest"] == 3
    assert "starts again" not in found["said"]


CYCLE = """
    class Cycle:
        def __del__(self, write=os.write):
            write(2, b"collected\\n")

    cycle = Cycle()
    cycle.itself = cycle
"""


@pytest.mark.parametrize(("options", "is_collected"), [((), False), (("--write", "."), True)])
def test_only_a_run_that_keeps_nothing_skips_the_collection_at_its_exit(run_script, options, is_collected):
    run = run_script("\n    import os" + CYCLE, "--gpu", "none", "--no-weights", *options)
    assert (run["outcome"], "collected\n" in run["stderr"]) == ("completed", is_collected)


def test_a_fork_still_flushes_a_file_that_was_left_open(fit):
    work = """
        rows = int(sys.argv[1].partition("=")[2])
        cycle.log = open(os.dup(2), "w", buffering=4096)
        cycle.log.write(f"begun {rows}.")
        torch.ones(rows << 27, device="cuda")
    """
    found = fit(CYCLE, work=work)
    assert forked(found) == {True}
    assert all(f"begun {each['value']}." in found["said"] for each in found["probes"])


def test_an_answer_that_a_fresh_process_doesnt_give_is_searched_for_again(fit):
    work = "first = os.getpid()\nrows = int(sys.argv[1][7:])\ntorch.ones(rows << 26 + (os.getpid() == first), device=0)"
    found = fit(work=work)
    assert (found["largest"], forked(found)) == (3, {False})
    assert "starts again" in found["said"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 300), st.integers(0, 301), st.integers(1, 8))
def test_the_first_guess_is_always_the_next_value_and_three_cover_two(high, limit, jobs):
    seen, guessed = {}, []

    def whole(probe):
        return search(1, high, probe)

    def probe(value):
        guesses = next_probes(whole, seen, (True, False), jobs)
        assert guesses[0] == value and len(guesses) <= jobs and not seen.keys() & set(guesses)
        assert jobs < 3 or not guessed or value in guessed[-1]
        guessed.append(guesses)
        seen[value] = value <= limit
        return seen[value]

    whole(probe)
