"""Recurrent layers go through cuDNN's op, whose two spaces are estimates that the verdict takes as a range."""

import pytest
from fidelity import checks as comparisons
from fidelity.published import SETUPS
from tests.virtual_gpu.test_backend import PYTHONS

from memcases import GiB, MiB

STEPS, BATCH, INPUTS, WIDTH = 50, 64, 256, 768
# In bytes of float32: a buffer for the whole sequence, the input, and one layer's state.
BUFFER, SOURCE, STATE = STEPS * BATCH * WIDTH * 4, STEPS * BATCH * INPUTS * 4, BATCH * WIDTH * 4
# The reserve space and the flat weights of this LSTM in float16 on a real GPU, less 16 bytes of the first. They are in
# PyTorch's benchmarks/dynamo/microbenchmarks/operator_inp_logs/torchbench_train/tts_angular_training.txt.
LOGGED_RESERVE, LOGGED_WEIGHTS = 24_576_000, 3_151_872 * 2


@pytest.fixture(scope="module", params=PYTHONS)
def checks(request, run_checks):
    python = request.param if "/" in request.param else request.getfixturevalue(request.param)
    return run_checks("recurrent.py", python, "--gpu", "A100-40GB")


def test_the_published_peaks_that_the_estimate_was_not_made_from_are_met(first_compiling_python):
    setup = next(setup for setup in SETUPS if setup.name == "recurrent-unseen")
    rows = list(comparisons.against_published(setup, str(first_compiling_python)))
    assert (len(rows), [row.cells for row in rows if row.fails]) == (10, [])


def test_forward_keeps_the_reserve_space_and_the_first_states(checks):
    assert {name: found["kept"] for name, found in checks["kinds"].items()} == {
        "half": LOGGED_RESERVE + STATE,
        "tanh": 7 * BUFFER + 4 * STATE,
        # https://github.com/pytorch/pytorch/issues/2895 has 27 for four layers.
        "gru": 27 * BUFFER + 4 * STATE,
        "both ways": 2 * (11 * BUFFER + 4 * STATE),
        "projected": 6 * BUFFER + STATE + BATCH * INPUTS * 4,
        "packed": 6 * BUFFER + STATE,
    }


def test_weights_share_a_block_and_so_do_their_gradients_if_there_are_biases(checks):
    found = {name: (each["output"][2], *each["blocks"]) for name, each in checks["kinds"].items()}
    plain = dict.fromkeys(("half", "tanh", "gru", "packed"), (WIDTH, 1, 1))
    assert found == {**plain, "both ways": (2 * WIDTH, 1, 1), "projected": (INPUTS, 1, 3)}


def test_a_weight_outside_that_block_has_all_of_them_copied_for_each_call(checks):
    assert checks["scattered_weights"] == 3 * WIDTH * (INPUTS + WIDTH + 2) * 4


def test_autocast_keeps_copies_of_the_weights_and_the_input_in_float16(checks):
    assert checks["autocast"]["output"] == [STEPS, BATCH, WIDTH, "torch.float16"]
    assert checks["autocast"]["kept"] == LOGGED_RESERVE + LOGGED_WEIGHTS + SOURCE // 2 + STATE


def test_dropout_takes_its_random_state_once(checks):
    kept = 14 * BUFFER + 2 * STATE
    assert checks["dropout"] == [kept + 2 * MiB, kept]


def test_inference_takes_a_workspace_and_no_reserve_space(checks):
    found, states = checks["inference"], 2 * STEPS * WIDTH * 4
    # The batch comes first here, so the input is copied, and the output lies in memory by step.
    assert found["peak"] == 4 * states + SOURCE + BUFFER + (3 * BUFFER + SOURCE + 8 * MiB)
    assert found["strides"] == [WIDTH, STEPS * WIDTH, 1]
    assert found["backward"] == "RuntimeError: cudnn RNN backward can only be called in training mode"


def test_torchs_own_cells_run_only_where_they_would_on_a_real_gpu(checks):
    through_cudnn = {name for name, node in checks["paths"].items() if node.startswith("CudnnRnn")}
    assert through_cudnn == {"relu", *(["bfloat16"] if checks.release >= (2, 10) else [])}
    cudnn, cuda = checks["versions"]
    assert cudnn > 8000 if cuda else cudnn is None


TRAINING = """
    import torch
    layers = torch.nn.LSTM(64, 256, 2).cuda()
    layers(torch.randn(1000, 64, 64, device="cuda"))[0].sum().backward()
"""


def test_the_verdict_is_unknown_between_the_ends_of_the_estimate(run_script, reported_python):
    def judged(room):
        run = run_script(TRAINING, "--gpu", "8GiB@8.0", "--context", f"{8 * GiB - room}B", python=reported_python)
        return run, (run["verdict"], run["outcome"], [warning["name"] for warning in run["warnings"]])

    run, found = judged(7 * GiB)
    assert found == ("fits", "completed", [])
    assert "could be as high as" in run["assumptions"]["cudnn-recurrent"]
    peak, most = (run["metrics"][f"gpu0.{name}"] for name in ("peak_allocated", "peak_allocated_most"))
    assert judged(most - MiB)[1] == ("unknown", "completed", ["cudnn-workspace"])
    assert judged(peak - 50 * MiB)[1] == ("unknown", "oom", ["cudnn-workspace", "cudnn-recurrent"])
    assert judged(peak // 2)[1][:2] == ("does-not-fit", "oom")
