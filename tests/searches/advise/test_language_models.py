"""The fixes for transformers' and diffusers' models, and what each fix costs."""

import json
import subprocess

import pytest
from fidelity.running import interpreter
from tests.searches.estimate.test_runs import pipeline
from tests.virtual_gpu.test_trl import BATCH, TEXT, TOKENS, WEIGHTS, WIDTH, WORDS, write_model

LOGITS = BATCH * TOKENS * WORDS * 4
LARGE = ("--gpu", "A100-40GB", "--no-weights")
LOOP = f"""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("model")
    model.to("cuda")
    model.train()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.ones({BATCH}, {TOKENS}, dtype=torch.long, device="cuda")
    for _ in range(3):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    write_model(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def savings(advice):
    assert {each["status"] for each in advice["remedies"]} == {"fits"}, advice["said"]
    return {name: advice["need"] - each["peak_allocated"] for name, each in advice["by_name"].items()}


def test_a_fix_costs_what_its_ops_compute_and_move(write, advise):
    source = """
        import torch

        blocks = [torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(2))) for _ in range(4)]
        model = torch.nn.Sequential(*blocks).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            x = torch.ones(4096, 1024).cuda().requires_grad_()
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
    """
    only = ("gradient-checkpointing", "half-weights")
    advice = advise(write("train.py", source), "--gpu", "4GB@8.0", only=only, python=interpreter("2025"))
    product, batch = 2 * 4096 * 1024 * 1024, 4096 * 1024 * 4
    assert (advice["effort"]["flops"], advice["effort"]["bytes_sent"]) == (8 * 3 * product, batch)
    recomputing, halved = (advice["by_name"][name] for name in only)
    # The backward pass needs only the input of a block's second layer, so recomputing stops there.
    assert recomputing["effort"]["flops"] == (8 * 3 + 4) * product
    assert recomputing["cost"].startswith("1.17 times the FLOPs and ")
    assert halved["effort"]["flops"] == advice["effort"]["flops"]
    assert 0.5 < halved["effort"]["bytes_moved"] / advice["effort"]["bytes_moved"] < 0.65


def test_a_loop_gets_fixes_whose_packages_are_installed_beside_its_environment(write, advise, by_hand):
    script, python = write("train.py", LOOP), interpreter("current")
    advice = advise(script, *LARGE, only=("fused-loss", "activation-offloading", "4-bit-loading"), python=python)
    saves, fixes = savings(advice), advice["by_name"]
    assert saves["fused-loss"] > 2 * LOGITS and saves["4-bit-loading"] > 2 * WEIGHTS
    assert fixes["fused-loss"]["change"].startswith("pip install liger-kernel==")
    assert "The kernels of Triton aren't counted" in fixes["fused-loss"]["cost"]
    assert fixes["activation-offloading"]["effort"]["bytes_sent"] > 2 * LOGITS
    assert subprocess.run([python, "-c", "import peft"], capture_output=True).returncode == 1

    qlora = fixes["4-bit-loading"]
    assert (qlora["title"], qlora["results"]) == ("LoRA with 4-bit loading", "differs")
    assert "bitsandbytes==" in qlora["change"] and "peft==" in qlora["change"]
    run = by_hand(script, qlora, *LARGE, python=interpreter("current-finetuning"))
    assert (run["verdict"], run["peak"]) == ("fits", qlora["peak_allocated"])


def test_an_old_torch_gets_a_bitsandbytes_that_runs_on_it(write, advise, reported_python):
    source = """
        import torch

        model = torch.nn.Linear(4096, 4096, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for _ in range(3):
            model(torch.ones(8, 4096).cuda()).sum().backward()
            optimizer.step()
    """
    advice = advise(write("train.py", source), "--gpu", "T4", only=["8-bit-optimizer"], python=reported_python)
    assert savings(advice)["8-bit-optimizer"] > 5 * 4096 * 4096
    assert advice["remedies"][0]["change"].startswith("pip install bitsandbytes==0.42.0")


def test_trl_is_given_its_own_flags(tmp_path, advise):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text(f"{json.dumps({'text': TEXT})}\n" * BATCH)
    command = ["python", "-m", "trl.scripts.sft", "--model_name_or_path", "model", "--dataset_name", "data"]
    command += ["--output_dir", "out", "--report_to", "none", "--save_strategy", "no"]
    only, python = ("fused-loss", "4-bit-loading"), interpreter("2025-finetuning")
    advice = advise(*LARGE, "--", *command, only=only, python=python)
    assert savings(advice)["fused-loss"] > 2 * LOGITS and savings(advice)["4-bit-loading"] > 2 * WEIGHTS
    assert [advice["by_name"][name]["change"] for name in only] == [
        "Add to its arguments: --use_liger_kernel True",
        "Add to its arguments: --load_in_4bit True --use_peft True",
    ]


def test_generation_gets_chunks_and_a_smaller_cache(write, advise):
    source = """
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("model", num_hidden_layers=16).cuda()
        model.generate(torch.ones(1, 8192, dtype=torch.long, device="cuda"), max_new_tokens=2)
    """
    only = ("chunked-prefill", "quantized-cache")
    advice = advise(write("generate.py", source), *LARGE, only=only, python=interpreter("current"))
    state = 8192 * WIDTH * 4
    # An MLP holds three tensors of twice the width. The cache has 32, and quantizing one takes several more for a time.
    assert savings(advice)["chunked-prefill"] > 5 * state
    assert savings(advice)["quantized-cache"] > 8 * state
    assert advice["by_name"]["quantized-cache"]["results"] == "differs"


def test_a_pipeline_is_offloaded_and_its_vae_tiled(tmp_path, write, advise, edited):
    source = f"""
        from diffusers import DiffusionPipeline

        pipe = DiffusionPipeline.from_pretrained({pipeline(tmp_path / "pipeline")!r})
        pipe = pipe.to("cuda")
        pipe("a", num_inference_steps=2, height=128, width=128)
    """
    (tmp_path / "pipeline" / "vae" / "config.json").write_text('{"block_out_channels": [512]}')
    script, only = write("draw.py", source), ("vae-tiling", "model-offload")
    advice = advise(script, *LARGE, only=only, python=interpreter("current-finetuning"))
    saves, offloaded = savings(advice), advice["by_name"]["model-offload"]
    assert 0 < saves["model-offload"] < advice["held"]["parameters"] < saves["vae-tiling"]
    assert edited(script, offloaded["change"]).splitlines()[3:-1] == ["pipe.enable_model_cpu_offload()"]
    assert offloaded["effort"]["bytes_sent"] > advice["effort"]["bytes_sent"]
