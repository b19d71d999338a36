"""TRL's own training scripts, unmodified, with the Triton kernels of TRL and of Liger."""

import json

import pytest
from fidelity.running import interpreter

from memcases import MiB

WIDTH, WORDS, LAYERS, BATCH, TOKENS = 512, 32768, 2, 8, 256
WEIGHTS = 4 * WIDTH * (2 * WORDS + 1 + LAYERS * (4 * WIDTH + 3 * 2 * WIDTH + 2))
TEXT = " ".join(["a"] * TOKENS)


def write_model(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": WORDS}
    config |= {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 8}
    words = {"type": "WordLevel", "vocab": {"pad": 0, "a": 1, "end": 2, "b": 3}, "unk_token": "a"}
    files = {
        "model/config.json": {**config, "num_hidden_layers": LAYERS},
        "model/tokenizer.json": {"added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words},
        "model/tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "end",
            "pad_token": "pad",
            # Without one, TRL cuts the embedding down to the tokenizer's words.
            "chat_template": "{{ messages }}",
        },
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))


@pytest.fixture
def train(memcases, tmp_path):
    write_model(tmp_path)

    def run(stack, script, example, *arguments):
        (tmp_path / script).mkdir(exist_ok=True)
        (tmp_path / script / "train.jsonl").write_text(f"{json.dumps(example)}\n" * 4 * BATCH)
        options = ["--json", "--strict", "--python", interpreter(stack), "--gpu", "A100-40GB", "--no-weights"]
        names = ["--model_name_or_path", "model", "--dataset_name", script, "--output_dir", "out"]
        command = ["python", "-m", f"trl.scripts.{script}", *names, "--report_to", "none", *arguments]
        variables = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        finished = memcases("run", *options, "--steps", "2", "--", *command, env=variables)
        assert finished.returncode == 0, finished.stderr[-3000:]
        return json.loads(finished.stdout)["runs"][0]

    return run


def test_ligers_fused_loss_spares_supervised_fine_tuning_its_logits(train):
    plain, fused = (train("2025-finetuning", "sft", {"text": TEXT}, *more) for more in ([], ["--use_liger_kernel"]))
    assert ("triton" in plain["assumptions"], "triton" in fused["assumptions"]) == (False, True)
    logits = BATCH * TOKENS * WORDS * 4
    assert plain["metrics"]["gpu0.peak_allocated"] > 3 * WEIGHTS + 3 * logits
    assert 4 * WEIGHTS < fused["metrics"]["gpu0.peak_allocated"] < 5 * WEIGHTS + logits


@pytest.mark.parametrize(
    ("script", "example", "models"),
    [("sft", {"text": TEXT}, 1), ("dpo", {"prompt": TEXT, "chosen": " a a", "rejected": " b"}, 2)],
    ids=["sft", "dpo"],
)
def test_todays_trainers_hold_their_models_and_adams_state(train, script, example, models):
    run = train("current-finetuning", script, example, "--logging_steps", "1")
    held = run["peaks"]["gpu0"]["held"]
    assert "triton" in run["assumptions"]
    assert held["parameters"] == pytest.approx(models * WEIGHTS, abs=4 * MiB)
    assert held["optimiser state"] == pytest.approx(2 * WEIGHTS, abs=4 * MiB)


def test_qlora_trains_only_its_adapters(train):
    rank = 16
    run = train("current-finetuning", "sft", {"text": TEXT}, "--load_in_4bit", "--use_peft", "--lora_r", str(rank))
    held = run["peaks"]["gpu0"]["held"]
    embeddings, layers = 4 * WIDTH * 2 * WORDS, WEIGHTS - 4 * WIDTH * 2 * WORDS
    assert embeddings + layers / 8 < held["parameters"] < embeddings + layers / 4
    # PEFT adapts Llama's queries and values, and TRL keeps a quantized model's adapters in bfloat16.
    adapters = LAYERS * 2 * 2 * WIDTH * rank * 2
    # Fused AdamW also counts its steps on the GPU, in the smallest block for each of their tensors.
    assert held["optimiser state"] == 2 * adapters + LAYERS * 2 * 2 * 512
