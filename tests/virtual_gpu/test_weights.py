"""`--no-weights` with offloading, missing files and quantized checkpoints, and the roles of tensor subclasses."""

import re

import pytest
from fidelity.running import interpreter

from memcases import MiB

LAYER = 2048 * 2048


@pytest.fixture(scope="module")
def checks(run_checks):
    return run_checks("weights.py", interpreter("current-quantized"), "--gpu", "H100", "--no-weights")


def test_offloaded_weights_take_no_ram(checks):
    # The smallest of these models has 128 MiB of weights on the host.
    assert {way: growth for way, growth in checks["offloaded"].items() if growth > 16 * MiB} == {}


def test_other_tensors_on_the_host_are_written_and_counted(checks):
    found = checks["activations"]
    assert (found["last"], found["growth"]) == (3, pytest.approx(found["size"], abs=16 * MiB))


@pytest.mark.parametrize(
    ("way", "warnings", "extra"),
    [
        *((way, [], 0) for way in ("on-host", "empty-file", "entry", "load_file", "load_model", "resume")),
        ("anywhere", ["missing-checkpoint"], 0),
        ("on-gpu", ["missing-dtype"], 4 * LAYER),
        ("load_file-on-gpu", ["missing-dtype"], 4 * LAYER),
        ("assigned", ["missing-dtype"], 0),
    ],
)
def test_missing_weights_load_and_are_in_doubt_where_the_file_would_decide_gpu_memory(checks, way, warnings, extra):
    assert (checks[way]["answer"], list(checks[way]["warned"])) == ({"stopped": None, "extra": extra}, warnings)


@pytest.mark.parametrize("use", ["optimizer", "data", "batches", "argument"])
def test_a_missing_file_stops_any_other_use(checks, use):
    assert re.fullmatch(r"Unmodelled: .*reads missing\.pt.*isn't there.*", checks[use]["answer"]["stopped"])
    assert list(checks[use]["warned"]) == ["missing-checkpoint"]


@pytest.mark.parametrize(("question", "verdict"), [("model", "fits"), ("optimizer", "unknown")])
def test_an_entry_of_a_missing_file_that_no_module_loads_makes_the_verdict_unknown(on_gpu, question, verdict):
    source = f"""
        import torch
        checkpoint = torch.load("last.pt", map_location="cpu")
        torch.nn.Linear(1024, 1024).cuda().load_state_dict(checkpoint["model"])
        print({question!r} in checkpoint)
    """
    run = on_gpu(source, "--no-weights")
    assert (run["outcome"], run["verdict"]) == ("completed", verdict), run["stderr"]


def test_what_a_tensor_subclass_wraps_has_its_role(checks):
    assert checks["subclasses"] == {"parameters": LAYER, "optimiser state": LAYER}


@pytest.mark.parametrize("name", ["w4a16", "w8a16", "fp8", "fp8-unpacked", "mxfp4"])
@pytest.mark.parametrize("source", ["folder", "hub", "config"])
def test_a_quantized_checkpoint_loads_and_runs_as_its_real_files_do(checks, name, source):
    found = checks[name]["answer"]
    assert found[source] == found["real"]
    assert "stored-quantization" not in checks[name]["warned"]


def test_packed_weights_keep_their_shapes_and_only_metadata_comes_from_the_hub(checks):
    found, layer = checks["w4a16"]["answer"]["hub"], "model.layers.0.mlp.up_proj"
    assert found["shapes"][f"{layer}.weight_shape"] == [256, 128]
    assert found["tensors"][f"{layer}.weight_packed"] == ["torch.int32", 256, 128 // 8]
    # That is the size of the smallest packed weight.
    assert 0 < checks["most sent"] < 128 * 128 // 2
