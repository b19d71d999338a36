"""Weights under --no-weights: offloaded, missing, quantized in a checkpoint, and wrapped in tensor subclasses."""

import gc
import os
import pathlib
import shutil
import tempfile

from mock_hub import ROOT, SENT

# isort: split
import accelerate
import safetensors.torch
import torch
import transformers
from checks import allocated, check, first_run_only, noted, peak, refusal
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import helpers
from diffusers import DiffusionPipeline, Transformer2DModel
from torchao.optim import AdamW8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from memcases import record
from memcases.profiler.roles.scan import survey

first_run_only()
# With threads, the peak of loading depends on their timing.
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
WIDTH = 2048


def resident():
    gc.collect()
    (line,) = [each for each in pathlib.Path("/proc/self/status").read_text().splitlines() if "RssAnon" in each]
    return int(line.split()[1]) * 1024


def layers(count=16, **options):
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False, **options) for _ in range(count)))


class Packed(torch.nn.Module):
    """Keeps its weight as a buffer, as GPTQ's layers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.randn(WIDTH, 16 * WIDTH, device="cuda"))


class Pipeline(DiffusionPipeline):
    model_cpu_offload_seq = "transformer"

    def __init__(self, transformer):
        self.register_modules(transformer=transformer)


def host_growth(model, offload, call=lambda model: model(torch.ones(1, WIDTH, device="cuda"))):
    before = resident()
    with torch.no_grad():
        kept = offload(model)
        for _ in range(2):
            call(model)
    growth = resident() - before
    del kept
    return growth


def through_pipeline(enable):
    model = Transformer2DModel(num_attention_heads=16, attention_head_dim=128, in_channels=32, num_layers=1)
    pipeline = Pipeline(model)

    def call(model):
        model(torch.ones(1, 32, 4, 4, device="cuda"))
        pipeline.maybe_free_model_hooks()

    return host_growth(model, lambda model: enable(pipeline), call)


@check
def offloaded():
    def by_data(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.cuda()
            parameter.data = parameter.data.cpu()

    def nothing(model):
        pass

    def in_groups(pipeline, **options):
        pipeline.transformer.enable_group_offload(torch.device("cuda"), offload_type="leaf_level", **options)

    return {
        "to": host_growth(layers(), lambda model: model.cuda().to("cpu", torch.bfloat16), nothing),
        "data": host_growth(layers(), by_data, nothing),
        "buffer": host_growth(Packed(), lambda model: model.cpu(), nothing),
        "pinned": host_growth(layers(), lambda model: [each.pin_memory() for each in model.parameters()], nothing),
        "cpu_offload": host_growth(layers(device="cuda"), lambda model: accelerate.cpu_offload(model, 0)),
        "model": through_pipeline(Pipeline.enable_model_cpu_offload),
        "sequential": through_pipeline(Pipeline.enable_sequential_cpu_offload),
        "group": through_pipeline(in_groups),
        "streamed": through_pipeline(lambda pipeline: in_groups(pipeline, use_stream=True)),
    }


@check
def activations():
    """Tensors that aren't weights take their memory, even at the address that a weight has left."""
    model = torch.nn.Linear(WIDTH, 8 * WIDTH, bias=False).cuda()
    before = resident()
    filled = torch.empty(WIDTH, 8 * WIDTH).fill_(3)
    with torch.no_grad():
        copied = model(torch.ones(WIDTH, WIDTH, device="cuda")).cpu()
    return {"last": filled[-1, -1].item(), "growth": resident() - before, "size": filled.nbytes + copied.nbytes}


def loading_missing(name, load):
    def run():
        model = layers(1, device="cuda")
        before = allocated()
        stopped = refusal(lambda: load(model))
        return {"stopped": stopped, "extra": peak() - before}

    run.__name__ = name
    noted(run)


def resume(model):
    try:
        checkpoint = torch.load("last.pt")
    except FileNotFoundError:
        return
    raise AssertionError(checkpoint)


def on_host(path="missing.pt"):
    return torch.load(path, map_location="cpu")


pathlib.Path("empty.pt").touch()
MISSING = {
    "on-host": lambda model: model.load_state_dict(on_host()),
    "empty-file": lambda model: model.load_state_dict(on_host("empty.pt")),
    "entry": lambda model: model.load_state_dict(on_host().get("model")),
    "load_file": lambda model: model.load_state_dict(safetensors.torch.load_file("missing.safetensors")),
    "load_model": lambda model: safetensors.torch.load_model(model, "missing.safetensors"),
    "resume": resume,
    "anywhere": lambda model: model.load_state_dict(torch.load("missing.pt")),
    "on-gpu": lambda model: model.load_state_dict(torch.load("missing.pt", map_location="cuda")),
    "load_file-on-gpu": lambda model: model.load_state_dict(safetensors.torch.load_file("missing.safetensors", 0)),
    "assigned": lambda model: model.load_state_dict(on_host(), assign=True),
    "optimizer": lambda model: torch.optim.Adam(model.parameters()).load_state_dict(on_host()["optimizer"]),
    "data": lambda model: on_host().cuda(),
    "batches": lambda model: list(on_host()),
    "argument": lambda model: model(on_host()),
}
for name, load in MISSING.items():
    loading_missing(name, load)


def roles_of(*tensors):
    """The bytes of each role, among the storages of these tensors."""
    owners, sizes = survey(torch).owners, {}
    for tensor in tensors:
        role = owners[tensor.data_ptr()].role if tensor.data_ptr() in owners else "none"
        sizes[role] = sizes.get(role, 0) + tensor.nbytes
    return sizes


@check
def subclasses():
    quantized, trained = layers(1, dtype=torch.bfloat16), layers(1, device="cuda")
    quantize_(quantized, Int8WeightOnlyConfig(), device="cuda")
    optimizer, weight = AdamW8bit(trained.parameters()), trained[0].weight
    # Its step is compiled, which is slow.
    optimizer.state[weight]["exp_avg"] = state = optimizer._new_buffer(weight, True)
    return roles_of(quantized[0].weight.qdata, state.codes)


SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 1, "vocab_size": 64, "head_dim": 64, "dtype": "bfloat16"}


def compressed(folder, form, **weights):
    """Have compressed-tensors quantize and save a Llama."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPE))
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data = torch.ones_like(parameter)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def rewritten(folder, config, settings, convert):
    """Save a model, and then put `convert`'s tensors in the place of each of its own."""
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    plain = safetensors.torch.load_file(folder / "model.safetensors")
    stored = {name + end: each.clone() for name in plain for end, each in convert(name, plain[name]).items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = settings
    config.save_pretrained(folder)


def in_fp8(name, weight):
    """As DeepSeek-V3's checkpoint has it: a float32 scale for each block of 128 by 128, and the experts apart."""
    if not name.endswith("_proj.weight"):
        return {"": weight}
    return {"": weight.to(torch.float8_e4m3fn), "_scale_inv": torch.ones(len(weight) // 128, weight.shape[1] // 128)}


def in_mxfp4(name, weight):
    """As gpt-oss's checkpoint has it: 16 bytes and a scale for each 32 weights of an expert's row."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {"": weight}
    blocks = len(weight), weight.shape[2], weight.shape[1] // 32
    return {"_blocks": torch.ones(*blocks, 16, dtype=torch.uint8), "_scales": torch.ones(blocks, dtype=torch.uint8)}


EXPERTS = {"num_experts_per_tok": 2, **SHAPE}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MAKERS = {
    "w4a16": lambda folder: compressed(folder, "pack-quantized", num_bits=4, strategy="group", group_size=64),
    "w8a16": lambda folder: compressed(folder, "float-quantized", num_bits=8, type="float", strategy="channel"),
    "fp8": lambda folder: rewritten(
        folder, transformers.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=256, **EXPERTS), FP8, in_fp8
    ),
    "mxfp4": lambda folder: rewritten(
        folder, transformers.GptOssConfig(num_local_experts=4, **EXPERTS), {"quant_method": "mxfp4"}, in_mxfp4
    ),
}


def measured(load, device):
    # Otherwise only the first model would make these two numbers on the GPU.
    helpers._calculate_range.cache_clear()
    gc.collect()
    before = allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    model = load(device_map=device)
    found = {"loaded": allocated(device) - before, "peak": peak(device) - before}
    state = model.state_dict()
    found["tensors"] = {name: [str(each.dtype), *each.shape] for name, each in state.items()}
    found["shapes"] = {name: each.tolist() for name, each in state.items() if name.endswith("weight_shape")}
    # transformers has FP8's kernels on the hub.
    if not any(name.endswith("scale_inv") for name in state):
        with torch.no_grad():
            model(torch.ones(1, 8, dtype=torch.long, device=device))
        found["running"] = peak(device) - before
    return found


def loading_stored(name, **options):
    def run():
        MAKERS[name.split("-")[0]](folder := ROOT / name)
        bare = tempfile.mkdtemp()
        shutil.copy(folder / "config.json", bare)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(bare))]
        real = kind.from_pretrained.__wrapped__
        found = {"real": measured(lambda **place: real(kind, folder, **place, **options), 0)}
        for source, path in {"folder": folder, "hub": f"me/{folder.name}", "config": bare}.items():
            found[source] = measured(lambda **place: kind.from_pretrained(path, **place, **options), 0)  # noqa: B023
        return found

    run.__name__ = name
    noted(run)


for name in ("w4a16", "w8a16", "fp8"):
    loading_stored(name)
# Kept packed, these weights need code from the hub even to load.
loading_stored("mxfp4", quantization_config=transformers.Mxfp4Config(dequantize=True))
loading_stored("fp8-unpacked", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
record("most sent", max(SENT, default=0))
