"""What a user sees of a run with many ranks."""

from dataclasses import replace

import pytest

from memcases import MiB, load_result
from memcases.reports.plots import run_plots
from memcases.reports.site import bars
from memcases.reports.site.pages import site_files
from memcases.reports.text import run_summary, worst_rank
from memcases.results.folders import gather
from memcases.results.layout import Layout
from memcases.results.run import Gpu, Oom, Process, Run

# Rank 0 evaluates alone. With "stray", rank 1 uses its GPU meanwhile. With "oom", rank 1 has too much.
TRAIN = """
import os, sys, time, torch
from memcases import phase

def meet(name):
    open(f"{name}-{rank}", "w").close()
    while not os.path.exists(f"{name}-{1 - rank}"):
        time.sleep(0.02)

def take(mebibytes, device="cuda"):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device=device)

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
with phase("load"):
    model = torch.nn.Linear(4096, 4096, bias=False).cuda()
    stray = take(20, "cuda:0") if rank and "stray" in sys.argv else None
meet("loaded")
if rank == 0:
    with phase("eval"):
        logits = take(300)
meet("evaluated")
if rank and "oom" in sys.argv:
    kept = [take(1024) for _ in range(4)]
"""


@pytest.fixture
def shown(memcases, reported_python, tmp_path):
    def call(ranks, mode):
        (tmp_path / "train.py").write_text(TRAIN)
        options = ("--python", reported_python, "--timeout", 300, "--gpu", f"{ranks}x4GB@7.5", "--ranks", ranks)
        finished = memcases("run", "train.py", *options, "--", mode)
        assert finished.stdout, finished.stderr
        return " ".join(finished.stdout.split()), load_result(tmp_path / "results/train").runs[0]

    return call


def test_the_worst_of_4096_ranks_is_named_with_its_role_phase_and_strays(shown, tmp_path):
    said, run = shown(4096, "stray")
    # 64 MiB of weights, 300 of logits, and 20 from each of the other seven ranks of its node.
    assert "Rank 0 is the worst. It peaks at 504.0 MiB allocated" in said
    assert "440.0 MiB more than rank 1: 300.0 MiB more of other tensors, 140.0 MiB more of other processes'" in said
    assert "300.0 MiB of other, from a new tensor or copy at train.py:11" in said
    assert "in the phase 'eval'. Rank 1 doesn't have that phase" in said
    assert "Stray use: rank 1 put up to 20.0 MiB on GPU 0" in said
    assert "virtual GPUs 2-4095 (mirrored) 64.0 MiB" in said
    assert len(run_summary.describe_run(run).splitlines()) < 35
    assert (tmp_path / "results/train/result.json").stat().st_size < 4096 * 700
    assert (run.metrics["load.gpu1.peak_allocated"], run.metrics["gpu4095.peak_allocated"]) == (64 * MiB, 64 * MiB)
    assert ("load.gpu2.peak_allocated" in run.metrics, "gpu2" in run.peaks) == (False, False)

    titles = [axes.get_title("left") for axes in run_plots.timeline(run).axes]
    assert titles == ["rank 0, virtual GPU 0", "rank 1 (mirrored by 2-4095), virtual GPU 1"]
    page = site_files(gather([tmp_path / "results"]))["train.html"].decode()
    assert "ranks 2-4095 (mirrored from rank 1)" in page and "Rank 0 is the worst" in page
    assert (page.count('class="bar"'), page.count("<tr>") < 30) == (2, True)


def test_an_oom_in_another_rank_than_the_first_is_that_rank_s(shown):
    said, run = shown(8, "oom")
    assert "Rank 1 is the worst. It ran out of memory on virtual GPU 1. So did ranks 2-7, counting mirrored" in said
    assert "rank 1 (out of memory)" in said
    assert (run.oom.rank, run.oom.device) == (1, 1)
    assert "when rank 1 ran out" in run_plots.blocks_at_failure(run).get_suptitle()
    refused = [["refused" in axes.get_legend_handles_labels()[1]] for axes in run_plots.timeline(run).axes]
    assert refused == [[False], [True]]


def all_live(peaks):
    """A run in which each rank has this many MiB of activations."""
    cards = [
        {f"gpu{card}.peak_{kind}": peak * MiB for kind in ("allocated", "reserved")} for card, peak in enumerate(peaks)
    ]
    return Run(
        *("script", "python", "completed", Gpu("virtual", "T4-16GB", len(peaks), 16_000 * MiB)),
        metrics={name: size for metrics in cards for name, size in metrics.items()},
        processes=[Process(rank=rank, is_rank=True, card=rank, metrics=each) for rank, each in enumerate(cards)],
        peaks={f"gpu{card}": Layout({"activations": peak * MiB}) for card, peak in enumerate(peaks)},
        timeline={f"gpu{card}": [[0, 0, 0], [1, peak * MiB, peak * MiB]] for card, peak in enumerate(peaks)},
    )


def test_ranks_that_use_the_same_memory_are_named():
    eight, two = all_live([500] * 8), all_live([500, 501])
    assert worst_rank.describe(eight).startswith("Ranks 0-7 were simulated and use the same memory. Rank 0 peaks at")
    assert "Ranks 0 and 1 were simulated and use the same memory, to within 1.0 MiB. Rank 1" in worst_rank.describe(two)
    assert "Ranks 0 and 1 were measured" in worst_rank.describe(replace(two, gpu=replace(two.gpu, kind="real")))
    stages = worst_rank.describe(all_live([100, 100, 900, 901]))
    assert "Rank 3 is the worst, with rank 2." in stages and "801.0 MiB more of activations" in stages


def test_a_rank_that_was_stopped_on_its_way_to_the_same_oom_is_not_called_better():
    def said(stopped, peak):
        run = all_live([peak, 900])
        oom = Oom(1, 100 * MiB, 900 * MiB, 900 * MiB, 0, layout=run.peaks["gpu1"], rank=1)
        processes = [replace(run.processes[0], stopped=stopped), replace(run.processes[1], oom=oom)]
        timeline = {"gpu0": [[1, peak * MiB, 0], [2, 0, 0]], "gpu1": [[1, 500 * MiB, 0], [2, 900 * MiB, 0], [3, 0, 0]]}
        return worst_rank.describe(replace(run, outcome="oom", oom=oom, processes=processes, timeline=timeline))

    assert said(stopped=True, peak=500).startswith("Rank 1 was the first to run out")
    assert said(stopped=True, peak=200).startswith("Rank 1 is the worst")
    assert "400.0 MiB more of activations" in said(stopped=False, peak=500)


def test_hundreds_of_live_ranks_that_all_differ_keep_the_highest():
    run = all_live([*range(100, 300), 5000, *range(300, 355)])
    tables = run_summary.figure_tables(run)
    assert [len(rows) for rows in tables] == [18, 18, 18]
    assert all(rows[1][0].endswith(" 200") and rows[-1][0] == "and 240 more rows, none higher" for rows in tables)
    assert [axes.get_title("left") for axes in run_plots.timeline(run).axes][::7] == [
        *("rank 200, virtual GPU 200", "rank 255, virtual GPU 255")
    ]
    assert len(bars.rank_peaks(run).bars) == 16
