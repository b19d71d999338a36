"""`memcases estimate` and its scripts, on today's libraries."""

import json
from pathlib import Path

import pytest
from fidelity.running import interpreter
from tests.checkpoints.test_no_weights import stable_diffusion

from memcases import MiB
from memcases.hardware import parse_gpus
from memcases.searches.estimate.scripts import PACKAGES, script_text
from memcases.searches.estimate.settings import Settings, with_defaults
from memcases.targets.models import find_model

# The small Llama's: its embeddings and its head, and the linear layers of its two blocks.
EMBEDDINGS, LINEAR = 2 * 32000 * 512, 2 * (4 * 512 * 512 + 3 * 512 * 1024)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def python():
    return interpreter("current-finetuning")


@pytest.fixture
def estimate(memcases, python, tmp_path):
    def call(*words):
        finished = memcases("estimate", *words, "--json", "--python", python, "--out", "out")
        assert finished.stdout, finished.stderr
        found = json.loads(finished.stdout)
        assert found == json.loads((tmp_path / "out" / "estimate.json").read_text())
        return {**found, "exit": finished.returncode, "text": finished.stderr}

    return call


def test_the_tests_run_the_versions_that_scripts_name(python):
    lock = (Path(python).parents[1] / "lock.txt").read_text().split()
    assert [each for each in PACKAGES if "==" in each and each not in lock] == []


def test_generation_fits_up_to_the_batch_that_is_found(estimate, folder):
    found = estimate(folder(), "--task", "generate", "--gpu", "2GiB@8.6", "--context", "1850MiB", "--new-tokens", "2")
    assert (found["format"], found["verdict"], found["exit"], found["serving"]) == (1, "fits", 0, None), found["text"]
    assert found["held"]["parameters"] == pytest.approx(2 * (EMBEDDINGS + LINEAR), abs=2 * MiB)
    assert found["need"] == sum(found["held"].values()) == found["usable"] - found["headroom"]
    largest = found["largest"]["fits"]
    assert largest > 1
    assert f"The largest --batch that fits is {largest}, and {largest + 1} doesn't." in found["text"]
    assert "Fits on a virtual" in found["text"]
    assert "--dtype bfloat16" in found["text"]


def test_sharded_training_that_doesnt_fit_has_its_whole_need_and_spares_an_edited_script(estimate, folder, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "train.py").write_text("mine")
    found = estimate(folder(), "--task", "train", "--gpu", "2x1500MiB@8.6", "--search", "none")
    assert (found["verdict"], found["exit"], found["headroom"]) == ("does-not-fit", 1, None), found["text"]
    assert found["need"] > found["usable"]
    # Each GPU has half of Adam's two float32 moments.
    assert found["held"]["optimiser state"] == pytest.approx(4 * (EMBEDDINGS + LINEAR), abs=4 * MiB)
    assert (tmp_path / "out" / "train.py").read_text() == "mine"
    assert "torchrun --nproc-per-node 2" in Path(found["script"]).read_text()


def llava(folder):
    path = Path(
        folder(
            "llava",
            architectures=["LlavaForConditionalGeneration"],
            model_type="llava",
            text_config={"model_type": "llama", "vocab_size": 64, **SMALL},
            vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, **SMALL},
            image_token_index=1,
        )
    )
    files = {
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "chat_template": "<image> text",
            "image_processor": {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "image_token": "<image>"},
        "tokenizer.json": {
            "added_tokens": [],
            "model": {"type": "WordLevel", "vocab": {"?": 0, "<image>": 1}, "unk_token": "?"},
        },
    }
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    return str(path)


def pipeline(path):
    files = {name: each for name, each in stable_diffusion().items() if not name.endswith(".safetensors")}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    configs = {
        "unet/config.json": {**blocks, "block_out_channels": [32], "sample_size": 8, "cross_attention_dim": 64},
        "vae/config.json": {},
        "text_encoder/config.json": {"model_type": "clip_text_model", **SMALL},
        "model_index.json": {**json.loads(files["model_index.json"]), "safety_checker": [None, None]},
    }
    for name, content in {**files, **{name: json.dumps(each).encode() for name, each in configs.items()}}.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return str(path)


# One process runs them all, since starting one takes most of the time.
EACH_SCRIPT = """
    import glob, runpy, sys
    import torch
    from memcases import record

    sys.argv[1:] = []
    for script in sorted(glob.glob("*-script.py")):
        found = runpy.run_path(script)
        model = found["model"] if "model" in found else found["pipeline"].unet
        weights = list(model.parameters())
        assert all(each.is_cuda for each in weights)
        record(script.partition("-")[0], {
            "trained": sum(each.numel() for each in weights if each.requires_grad) if "settings" in found else 0,
            "packed": sum(each.numel() for each in weights if each.dtype == torch.uint8),
            "shape": list(found["make_batch"](2, 64)["input_ids"].shape) if "model" in found else None,
        })
"""


def test_the_script_of_each_kind_of_model_runs(run_script, python, folder, tmp_path):
    experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4}
    encoder = folder("bert", architectures=["BertForMaskedLM"], model_type="bert", **SMALL)
    t5 = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "decoder_start_token_id": 0}
    rows = {"batch": 2, "length": 64}
    jobs = {
        "qlora": (folder(), Settings("qlora", lora_rank=4, lora_targets="q_proj, v_proj", **rows)),
        "experts": (folder("moe", **experts, **SMALL, num_key_value_heads=2), Settings("lora", **rows)),
        "images": (llava(folder), Settings("lora", **rows)),
        "encoder": (encoder, Settings("train", **rows)),
        "seq2seq": (folder("t5", **t5, **SMALL, num_decoder_layers=1), Settings("generate", new_tokens=2, **rows)),
        "pipeline": (pipeline(tmp_path / "sd"), Settings("generate")),
    }
    for name, (path, asked) in jobs.items():
        model = find_model(path)
        settings = with_defaults(asked, model, parse_gpus("L4"))
        (tmp_path / f"{name}-script.py").write_text(script_text(model, settings, 1))
    run = run_script(EACH_SCRIPT, "--gpu", "L4", "--no-weights", "--every-step", python=python)
    assert (run["verdict"], run["records"].keys()) == ("fits", jobs.keys()), (run["warnings"], run["stderr"])
    assert run["work"]["steps"] == 4 * 3
    # Two layers in each of two blocks get two matrices of rank 4, and two weights share a byte.
    assert run["records"]["qlora"] == {"trained": 2 * 2 * 2 * 4 * 512, "packed": LINEAR // 2, "shape": [2, 64]}
    # The image's patches but one, a word, and then --length.
    assert run["records"]["images"]["shape"] == [2, 16 + 1 + 64]
