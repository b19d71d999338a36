"""Unmodified vLLM, on a small Llama's config. Each start takes long, so each test checks much of one."""

import json
import socket

import pytest

from memcases import GiB, MiB
from memcases.hardware import GPUS
from memcases.searches.estimate.scripts import VLLM

HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, VOCABULARY, LENGTH = 512, 1024, 2, 8, 4, 32000, 2048
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
# In 16 bits: the embeddings and the head, each layer's matrices, and a token's keys and values.
WEIGHTS = 2 * (2 * VOCABULARY * HIDDEN + LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH + 3 * INNER))
TOKEN = 2 * LAYERS * 2 * KV_WIDTH
ENVIRONMENT = ("--python", "3.12", "--with", VLLM, "--timeout", "800")


@pytest.fixture(autouse=True)
def llama(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = {
        **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"},
        **{"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY},
        **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": LENGTH},
    }
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(config))


@pytest.fixture
def run(memcases):
    def call(gpu, *words):
        finished = memcases("run", "--json", "--no-weights", "--gpu", gpu, *ENVIRONMENT, *words, timeout=1800)
        assert finished.stdout, finished.stderr
        return {**json.loads(finished.stdout)["runs"][0], "exit": finished.returncode, "log": finished.stderr}

    return call


def test_a_server_compiles_captures_takes_its_worst_load_and_stops(run, tmp_path):
    # Another server has the port.
    with socket.create_server(("127.0.0.1", 0)) as real:
        found = run(
            *("H100", "--", "vllm", "serve", "llama", "--skip-tokenizer-init", "--max-num-seqs", "8"),
            *("--port", real.getsockname()[1], "--compilation-config", json.dumps({"cache_dir": "compiled"})),
        )
    assert (found["exit"], found["verdict"], found["warnings"]) == (0, "fits", []), found["log"][-3000:]
    serving, metrics = found["serving"], found["metrics"]
    # The rest is the norms, the table of rotary positions, and the ends of the two embeddings' blocks of 32 MiB.
    assert 0 < serving["weights"] - WEIGHTS < 2 * MiB
    assert serving["kv_cache"] == TOKEN * serving["kv_cache_tokens"] == TOKEN * LENGTH * serving["concurrency"]
    assert f"GPU KV cache size: {serving['kv_cache_tokens']:,} tokens" in found["log"]
    # The rest of its share is the weights, one step, and the kernels that load late.
    gpu = GPUS["H100-80GB"]
    assert WEIGHTS + gpu.context / 3 < 0.9 * gpu.total - serving["kv_cache"] < GiB
    assert found["peaks"]["gpu0"]["of_activations"]["KV cache"] >= serving["kv_cache"]
    assert 0 < metrics["gpu0.graph_launches"] == gpu.total - gpu.context - found["usable"][0]
    assert {"compile", "cuda-graphs"} <= found["assumptions"].keys()
    assert "one request of 2,032 tokens, and then 8 at once" in found["assumptions"]["vllm-load"]
    assert "compile cache is disabled" in found["log"]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["llama", "results"]


def test_two_workers_share_the_weights_and_one_that_runs_out_after_the_check_decides(run, tmp_path):
    # The script has no main guard, which it needs only if vLLM can't fork.
    # The profile, which vLLM checks, comes before the KV cache. The warm-up repeats it beside one that fills the GPU.
    (tmp_path / "script.py").write_text(
        "from vllm import LLM\n"
        "LLM('llama', skip_tokenizer_init=True, enforce_eager=True, tensor_parallel_size=2, max_num_seqs=4096,\n"
        "    kv_cache_memory_bytes=20 * 2**30)\n"
    )
    found = run("2xL4", "script.py", "--nccl-buffers", "100MiB")
    assert (found["exit"], found["verdict"]) == (1, "does-not-fit"), found["log"][-3000:]
    assert 0 < found["serving"]["weights"] - WEIGHTS / 2 < 2 * MiB
    assert (found["serving"]["kv_cache"], found["serving"]["kv_cache_tokens"]) == (20 * GiB, 2 * 20 * GiB // TOKEN)
    # vLLM's own communicator, and torch's for the logits.
    assert found["metrics"]["gpu0.nccl_buffers"] == found["metrics"]["gpu1.nccl_buffers"] == 200 * MiB
    assert found["oom"]["allocated"] > 20 * GiB
    assert found["engine_failure"]["remedy"].endswith("ran out. Lower --kv-cache-memory-bytes or --max-num-seqs.")


def test_estimate_says_what_a_start_that_vllm_refuses_would_need(memcases, tmp_path):
    length, file = 1 << 18, tmp_path / "llama" / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "max_position_embeddings": length}))
    words = ("--task", "serve", "--gpu", "L4", "--batch", "2", "--gpu-memory-utilization", "0.02")
    finished = memcases("estimate", "llama", *words, "--search", "none", "--json", "--timeout", "800", timeout=1800)
    found = json.loads(finished.stdout)
    assert (finished.returncode, found["verdict"], found["serving"]) == (1, "does-not-fit", None), found["summary"]
    assert 0 < found["need"] - WEIGHTS - 2 * length * TOKEN < GiB / 2
    assert found["summary"].endswith("for 2 requests of 262,144 tokens, and takes 449.8 MiB. It refuses to start.")
    assert found["command"][:5] == ["vllm", "serve", str(file.parent), "--max-model-len", str(length)]
