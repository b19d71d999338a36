"""What ordinary code does with libraries, on the reported and the current stack, against arithmetic."""

import json

import pytest

from memcases.sizes import GiB

WIDTH, LAYERS, VOCABULARY = 512, 2, 32768
BLOCK = (12 * WIDTH**2 + 13 * WIDTH) * 4
WEIGHTS = (VOCABULARY + 256 + 2) * WIDTH * 4 + LAYERS * BLOCK


@pytest.fixture(scope="module")
def checks(library_python, run_checks):
    return run_checks("libraries.py", library_python, "--gpu", "T4-16GB", "--no-weights")


def test_from_pretrained_needs_only_the_config_and_honours_the_type(checks):
    assert checks["half_precision"] == WEIGHTS // 2


@pytest.mark.parametrize(("way", "rows"), [("greedy", 2), ("sampled", 2), ("beam", 6)])
def test_generation_makes_every_token_and_returns_its_scores(checks, way, rows):
    shape, held = checks["generation"][way]
    scores = 8 * rows * VOCABULARY * 4
    cache = 2 * LAYERS * rows * (16 + 7) * WIDTH * 4 if checks.release > (2, 0) else 0
    if way == "greedy" and checks.release == (2, 0):
        # There the first step's scores are a view of the logits of the whole prompt.
        scores += 15 * rows * VOCABULARY * 4
    assert shape == [2, 16 + 8]
    # The sequences and beam indices add a few hundred bytes.
    assert held == pytest.approx(scores + cache, abs=4096)


def test_a_pipeline_generates_text_and_keeps_only_the_weights(checks):
    assert checks["text_pipeline"] == [3 + 4, WEIGHTS]


def test_an_automatic_device_map_offloads_what_does_not_fit(checks):
    offloaded, held, shape = checks["offloading"]
    assert offloaded >= BLOCK
    assert held == WEIGHTS + 14 * BLOCK - offloaded
    assert shape == [2, 19]


def test_lora_keeps_gradients_and_moments_only_for_its_adapters(checks):
    assert checks["lora"] == WEIGHTS + 4 * LAYERS * 8 * (WIDTH + 3 * WIDTH) * 4


def test_trainer_steps_evaluates_and_saves_with_adams_state_on_the_gpu(checks):
    steps, held, evaluated, files = checks["trainer"]
    assert (steps, evaluated) == (3, True)
    assert held == pytest.approx(3 * WEIGHTS, abs=4096)
    assert "checkpoint-3" in files
    assert "no real weights" in checks.run["assumptions"]["saved"]


def test_a_torchvision_model_trains_and_its_cuda_extension_runs(checks):
    loaded, gradients, peak, pooled, gradient = checks["vision"]
    parameters, batch_norms, channels = 11_689_512, 20, 4800
    assert loaded == parameters * 4 + 2 * channels * 4 + batch_norms * 8
    assert gradients == parameters * 4
    assert peak > loaded + 2 * 4 * 64 * 112 * 112 * 4
    # For each region, 490 pooled values and the channel that each came from.
    assert (pooled, gradient) == (64 * 490 * (4 + 4), [2, 490, 50, 50])


def test_a_70b_model_generates_on_four_gpus_in_under_2_gib_of_host_memory(run_script, library_python, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = {"model_type": "llama", "vocab_size": 32000, "num_key_value_heads": 8, **shape}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = """
        import torch
        from transformers import AutoModelForCausalLM
        from memcases import record

        model = AutoModelForCausalLM.from_pretrained(".", torch_dtype=torch.bfloat16, device_map="auto")
        output = model.generate(torch.full((1, 512), 5).cuda(), max_new_tokens=3)
        record("tokens", output.shape[1])
        on_host = AutoModelForCausalLM.from_config(model.config).half()
    """
    run = run_script(source, "--gpu", "4xA100-80GB", "--no-weights", "--max-memory", "2GiB", python=library_python)
    assert (run["outcome"], run["error"], run["records"]["tokens"]) == ("completed", None, 515)
    # transformers 4.29 has no grouped heads.
    key_width = 8192 if run["versions"]["transformers"] == "4.29.2" else 1024
    weights = 2 * (2 * 32000 * 8192 + 8192 + 80 * 8192 * (2 * 8192 + 2 * key_width + 3 * 28672 + 2))
    assert sum(peak["held"]["parameters"] for peak in run["peaks"].values()) == pytest.approx(weights, abs=GiB / 100)


def test_a_mixture_of_experts_generates_and_trains(run_script, current_python):
    source = """
        import torch
        from transformers import AutoModelForCausalLM, MixtralConfig
        from memcases import record

        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(MixtralConfig(num_hidden_layers=1), dtype=torch.bfloat16)
            ids = torch.full((1, 512), 5)
        record("tokens", model.eval().generate(ids, max_new_tokens=3).shape[1])
        model.train()(ids, labels=ids).loss.backward()
    """
    run = run_script(source, "--gpu", "A100-80GB", python=current_python)
    assert (run["outcome"], run["error"], run["records"]["tokens"]) == ("completed", None, 515)
    weights = 2 * 4096 * (2 * 32000 + 2 * 4096 + 2 * 1024 + 8 * (3 * 14336 + 1) + 3)
    assert run["metrics"]["gpu0.allocated"] == pytest.approx(2 * weights, abs=GiB / 100)
