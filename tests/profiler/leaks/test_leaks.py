"""Leaks of known size are found, and what only looks like one isn't."""

import pytest

from memcases import MiB, load_result
from memcases.reports.text.run_summary import describe_run

# Each of the four layers saves its input and GELU's; `square` saves the output; and the batch is kept too.
GRAPH = (2 * 4 + 1) * 16 * MiB
LEAKS = {
    "outputs": (7 * MiB, "the list `kept`"),
    # In torch 2.0, `mean` saves its input too.
    "graph": (GRAPH + 16 * MiB, "the autograd graph of `total`"),
    "hooks": (16 * MiB, "the dict `seen`, while hooks pile up in `net[1]._forward_hooks`"),
    "joined": (16 * MiB, "the tensor `everything`"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_three_steps_show_a_leak_and_the_step_at_which_it_runs_out(loop, tmp_path, name):
    size, keeper = LEAKS[name]
    short = loop(name, "--steps", 3)
    growth = short["growth"]
    # The program's loop over its arguments may have more to run.
    assert (short["outcome"], set(short["warned"]) - {"later-work"}) == ("completed", {"growth"})
    assert short["verdict"] != "fits"
    assert growth["per_step"] == pytest.approx(size, rel=0.01)
    assert (growth["line"], growth["card"]) == (short["marked"][name], 0)
    assert growth["kept_by"].startswith(keeper)

    whole = loop(name)
    failed_at = whole["processes"][0]["steps"] + 1
    assert growth["runs_out_at_step"] == pytest.approx(failed_at, rel=0.03)
    assert whole["oom"]["cause"] in ("size", "fragmentation")
    assert (whole["oom"]["leak"], whole["growth"]["runs_out_at_step"]) == (whole["growth"], failed_at)
    said = describe_run(load_result(tmp_path / "results" / "script").runs[0])
    assert said.index("Leak ") < said.index("Asked ") < said.index("Cause    the leak")


MONITOR = """
import torch
from torch import nn

def main():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(4))).cuda()
    optimiser, watched = torch.optim.AdamW(net.parameters()), 0
    while True:
        inputs = torch.randn(2048, 2048, device="cuda")
        net(inputs).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        watched += net(inputs).square().mean()

main()
"""


def test_a_monitored_loss_on_todays_torch_fails_a_strict_run(run_script, current_python):
    run = run_script(MONITOR, "--gpu", "T4-16GB", "--steps", 3, "--strict", python=current_python)
    growth = run["growth"]
    assert (run["exit"], growth["line"], growth["kept_at"]) == (1, "script.py:13", "script.py:13")
    assert [(line["line"], line["per_step"]) for line in growth["lines"]] == [
        ("script.py:13", 128 * MiB),
        ("script.py:9", 16 * MiB),
    ]
    assert "leak: virtual GPU 0 grows by 144.0 MiB with each step" in run["stderr"]


def test_looking_at_a_functions_variables_keeps_no_tensor_alive(on_gpu):
    source = """
        import torch
        from memcases import record

        def main():
            optimiser, kept, levels = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1), [], []
            for _ in range(5):
                kept.append(torch.empty(1 << 18, device="cuda"))
                large = torch.empty(1 << 26, device="cuda")
                optimiser.step()
                del large
                levels.append(torch.cuda.memory_allocated() >> 20)
            record("levels", levels)
        main()
    """
    run = on_gpu(source)
    assert (run["records"]["levels"], run["growth"]["kept_by"]) == ([1, 2, 3, 4, 5], "the list `kept`")


def test_hooks_that_each_keep_more_run_out_sooner(loop):
    short, whole = loop("hooks_that_append", "--steps", 5), loop("hooks_that_append")
    growth = short["growth"]
    assert (growth["acceleration"], growth["line"]) == (MiB, short["marked"]["hooks_that_append"])
    assert growth["runs_out_at_step"] == pytest.approx(whole["processes"][0]["steps"] + 1, rel=0.03)


def test_a_list_on_the_host(loop):
    short, whole = loop("host", "--steps", 3, "--max-memory", "1GiB"), loop("host")
    growth = short["growth"]
    assert (growth["card"], growth["line"], growth["kept_by"]) == (None, short["marked"]["host"], "the list `history`")
    assert growth["per_step"] == pytest.approx(8 * MiB, rel=0.01)
    assert growth["runs_out_at_step"] == pytest.approx(whole["records"]["passed"], rel=0.03)


def test_a_leak_every_tenth_step_shows_through_varying_batches(loop):
    run = loop("every_tenth")
    assert run["growth"]["line"] == run["marked"]["every_tenth"]
    # The steps between two looks needn't be a multiple of ten.
    assert run["growth"]["per_step"] == pytest.approx(MiB, rel=0.15)


def test_without_an_optimizer_a_models_calls_are_steps(loop):
    run = loop("inference")
    leak = run["oom"]["leak"]
    assert (leak["kind"], leak["per_step"], leak["line"]) == ("call", GRAPH, run["marked"]["inference"])
    assert leak["kept_by"] == "the list `results`, with autograd graphs"


def test_so_are_repeated_phases(loop):
    run = loop("phases")
    growth = run["growth"]
    assert (growth["kind"], growth["per_step"], growth["line"]) == ("phase", 3 * MiB, run["marked"]["phases"])


def test_a_server_without_a_gpu_that_is_killed_has_told_of_its_leak(run_script, reported_python):
    source = """
        import os, signal, torch

        class Server:
            def __init__(self):
                self.model, self.log = torch.nn.Linear(8, 1 << 14), {}

            @torch.no_grad()
            def answer(self, request):
                self.log[request] = self.model(torch.ones(16, 8))

        server = Server()
        for request in range(20):
            server.answer(request)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run = run_script(source, "--gpu", "none", python=reported_python)
    growth = run["growth"]
    assert (run["outcome"], growth["line"], growth["kept_by"]) == ("error", "script.py:10", "the dict `self.log`")
    assert growth["per_step"] == pytest.approx(MiB, rel=0.01)


def test_memory_that_no_variable_keeps_needs_more_evidence(run_script):
    source = """
        import ctypes, sys
        from memcases import phase

        for _ in range(int(sys.argv[1])):
            with phase("request"):
                ctypes.CDLL(None).malloc(16 << 20)
    """
    assert run_script(source, "--", 4)["growth"] is None
    growth = run_script(source, "--", 12)["growth"]
    assert (growth["per_step"], growth["line"]) == (pytest.approx(16 * MiB, rel=0.01), None)


def test_our_own_lists_are_never_blamed(run_script):
    source = """
        from memcases import record
        from memcases.profiler import profiler
        from memcases.profiler.leaks.referrers import scan

        ours, theirs = profiler.active, []
        before = scan(None)
        for each in (ours.on_finish, theirs):
            each.append(lambda: None)
        record("grown", [each.path for each in scan(before).grown])
    """
    assert run_script(source)["records"]["grown"] == ["theirs"]


def test_healthy_loops_have_no_warning(loop):
    run = loop("decoding varying_batches longer_batches warming_up bounded cleared_each_epoch", "--strict")
    assert (run["outcome"], run["exit"], run["growth"]) == ("completed", 0, None)


def test_generation_is_no_leak_but_keeping_its_scores_is(on_gpu):
    source = """
        import sys, torch
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=256, n_head=2, vocab_size=8192)).cuda().eval()
        prompt, kept = torch.ones(64, 8, dtype=torch.long, device="cuda"), []
        options = dict(min_new_tokens=12, max_new_tokens=12, output_scores=True, return_dict_in_generate=True)
        for _ in range(4):
            kept[int(sys.argv[1]):] = [model.generate(prompt, pad_token_id=0, eos_token_id=0, **options).scores]
    """
    healthy, keeping = on_gpu(source, "--", 0), on_gpu(source, "--", 100)
    assert (healthy["outcome"], healthy["warnings"]) == ("completed", [])
    assert keeping["growth"]["step"] == "call from script.py:9"
    assert keeping["growth"]["per_step"] >= 12 * 64 * 8192 * 4
