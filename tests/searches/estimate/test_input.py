"""What `estimate` makes of a model's name and of its options, before anything runs."""

import ast
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from memcases.cli.main import main
from memcases.errors import BadInput, CannotJudge
from memcases.hardware import parse_gpus
from memcases.searches.estimate.scripts import PACKAGES, script_text
from memcases.searches.estimate.settings import Settings, with_defaults
from memcases.targets.models import Model, find_model
from memcases.targets.scripts import read_header

TOKEN = "hf_" + "a1B2" * 9
FILES = {
    "/me/gated/resolve/main/config.json": {"model_type": "llama"},
    "/me/sd/resolve/main/model_index.json": {"a": 1},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/me/gated/") and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, code = 401, "GatedRepo"
        elif self.path.startswith(("/me/gated/", "/me/sd/", "/me/gguf/")):
            status, code = (200, "") if self.path in FILES else (404, "EntryNotFound")
        else:
            status, code = (503, "") if self.path.startswith("/me/busy/") else (401, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(FILES.get(self.path)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield
        server.shutdown()


@pytest.fixture
def refusal(monkeypatch, tmp_path, capsys):
    """Call the command in this process, check that it refuses in one line and writes nothing, and return the line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)

    def call(words, code=2):
        assert main(["estimate", *words.split()]) == code
        assert not (tmp_path / "results").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return call


@pytest.mark.parametrize(
    ("name", "said", "code"),
    [
        ("me/gated", "me/gated is gated. Ask for access at http://127.0.0.1", 2),
        ("me/typo", "shows no such model. Check the name. If it is private, set HF_TOKEN", 2),
        ("me/gguf", "has neither transformers' config.json", 2),
        ("me/busy", "answers with status 503", 125),
        ("./missing", "neither a model's folder nor a name on the hub", 2),
        ("me/sd --task lora", "is a pipeline of diffusers'. Give --task generate", 2),
        ("me/sd --search length", "has no length", 2),
    ],
)
def test_a_model_that_cant_be_had_gets_one_error(hub, refusal, name, said, code):
    assert said in refusal(f"--task generate {name}", code)


def test_a_saved_login_opens_a_gated_model(hub, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / "token").write_text(f"{TOKEN}\n")
    assert find_model("me/gated") == Model("me/gated", {"model_type": "llama"})


def test_offline_a_model_comes_from_the_hubs_cache(tmp_path):
    with pytest.raises(CannotJudge, match="isn't in the hub's cache, and HF_HUB_OFFLINE is set"):
        find_model("me/model")
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": '{"model_type": "gpt2"}'}.items():
        file = tmp_path / "hub" / "hub" / "models--me--model" / name
        file.parent.mkdir(parents=True)
        file.write_text(text)
    assert find_model("me/model").config == {"model_type": "gpt2"}


def test_a_damaged_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text("[1, 2")
    with pytest.raises(BadInput, match=r"config\.json of .* is not a JSON object"):
        find_model(str(tmp_path / "config.json"))


@pytest.mark.parametrize(
    ("words", "config", "said"),
    [
        ("", {}, "required: --task"),
        ("--task infer", {}, "Choose from: train, lora, qlora, generate, serve."),
        ("--task serve --gpu 3xH100", {}, "3 GPUs can't share the 8 attention heads"),
        ("--task serve --length 5000", {}, "up to 4,096 tokens"),
        ("--task serve --quantize 4bit", {}, "give --quantize fp8"),
        ("--task serve --gpu-memory-utilization 90", {}, "--gpu-memory-utilization must be at most 1"),
        ("--task serve", {"architectures": ["BertModel"]}, "isn't a decoder"),
        ("--task generate --quantize fp8", {}, "is vLLM's"),
        ("--task generate --kv-cache-dtype fp8", {}, "doesn't apply to --task generate"),
        ("--task train --batch 0", {}, "--batch must be at least 1"),
        ("--task train --lora-rank 8", {}, "--lora-rank doesn't apply to --task train"),
        ("--task train --gpu real", {}, "runs on virtual GPUs"),
        ("--task train --dtype float16", {}, "trains only float32 weights"),
        ("--task lora --gpu T4 --dtype bfloat16", {}, "has no bfloat16"),
        ("--task lora --gpu T4 --attention flash", {}, "FlashAttention 2 doesn't run"),
        ("--task generate --gpu 32xH100", {}, "runs on one node"),
        ("--task generate --length 64 --new-tokens 64", {}, "counts the prompt and the new tokens"),
        ("--task generate -- --batch 2", {}, "nothing follows `--`"),
        ("--task train --length 5000", {"rope_theta": None}, "has only 4,096 positions"),
        ("--task train", {"quantization_config": {"quant_method": "awq"}}, "Give --task qlora"),
        ("--task train", {"architectures": ["ViTForImageClassification"]}, "give --head"),
        ("--task lora", {"architectures": ["LlavaForConditionalGeneration"], "vision_config": {}}, "--images 0"),
    ],
)
def test_settings_that_cant_work_are_refused(refusal, folder, words, config, said):
    folder(**config)
    assert said in refusal(f"llama {words}")


@pytest.mark.parametrize(
    ("task", "gpu", "config", "expected"),
    [
        ("train", "H100", {}, {"dtype": "float32", "autocast": "bfloat16", "checkpointing": "on", "parallel": None}),
        ("lora", "2xT4", {}, {"dtype": "float16", "autocast": "float16", "parallel": "fsdp", "lora_rank": 16}),
        ("qlora", "L4", {}, {"dtype": "float32", "lora_dropout": 0.05}),
        ("qlora", "L4", {"num_experts": 8}, {"dtype": "bfloat16", "lora_dropout": 0}),
        ("serve", "L4", {}, {"length": 4096, "batch": None, "dtype": None, "gpu_memory_utilization": 0.9}),
        ("generate", "L4", {}, {"length": 2048, "new_tokens": 16, "optimizer": None}),
        (
            *("train", "L4", {"architectures": ["RobertaForMaskedLM"], "max_position_embeddings": 514}),
            {"head": "classification", "length": 512, "checkpointing": "off"},
        ),
    ],
)
def test_defaults_follow_the_task_the_gpu_and_the_model(folder, task, gpu, config, expected):
    settings = with_defaults(Settings(task), find_model(folder(**config)), parse_gpus(gpu))
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("versions", "is_old"), [("==4.48.1", True), ("<5", True), ("<5.3", False), (">=4.40", False), ("", False)]
)
def test_the_script_suits_the_version_of_transformers(folder, versions, is_old):
    model = find_model(folder())
    text = script_text(
        model, with_defaults(Settings("lora"), model, parse_gpus("2xL4")), 2, [f"transformers{versions}"]
    )
    assert [each in text for each in ("torch_dtype=", "auto_wrap", "enable_input_require_grads")] == [is_old] * 3


def test_what_a_user_types_stays_text_in_the_script(folder, tmp_path):
    model = find_model(folder('it\'s "{{ 1 }}"\n\\n é🙂\udcff'))
    settings = with_defaults(Settings("lora", lora_targets="q\"), v'\\"), model, parse_gpus("L4"))
    (tmp_path / "lora.py").write_text(script_text(model, settings, 1, ["peft==0.21.0", 'einops; os_name=="posix"']))
    tree = ast.parse((tmp_path / "lora.py").read_bytes())
    assert {model.name, 'q")', "v'\\"} <= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    others = [each for each in PACKAGES if not each.startswith("peft")]
    assert read_header(tmp_path / "lora.py").requirements == [*others, "peft==0.21.0", 'einops; os_name=="posix"']
