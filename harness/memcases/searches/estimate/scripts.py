"""Write the script for a model and its settings: ordinary code, whose header (PEP 723) names its packages."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from packaging.specifiers import SpecifierSet

from memcases.environments.requirements import override, package_of, parse_requirement
from memcases.masking import mask
from memcases.searches.estimate.settings import ATTENTIONS, OPTIMIZERS, Settings
from memcases.targets.models import HEADS, Model

# Every script but that for vLLM names them all, so that one environment serves every model and task.
PACKAGES = (
    *("torch==2.16.0", "transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0", "bitsandbytes==0.51.0"),
    *("diffusers==0.43.0", "torchvision==0.29.2", "sentencepiece", "protobuf", "setuptools"),
)
VLLM = "vllm==0.19.0"
_FLASH_ATTENTION = "flash-attn==2.8.3"


def script_text(model: Model, settings: Settings, gpu_count: int, requirements: Sequence[str] = ()) -> str:
    """Return the script. `settings` have their defaults, and `requirements` add to or replace its packages."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # Whatever a user typed goes through one of these, and so can only be a literal.
    templates.filters.update(python=_literal, toml=lambda text: json.dumps(mask(text)))
    if settings.task == "serve":
        flags = serving_flags(model, settings, gpu_count)
        # The script makes up its tokens, so only images need the tokenizer's files.
        flags += [] if settings.images else [["--skip-tokenizer-init"]]
        header = {"python": "==3.12.*", "packages": override([VLLM], requirements)}
        return templates.get_template("serve.py.jinja").render(header, flags=flags, images=settings.images)
    packages = override([*PACKAGES, *([_FLASH_ATTENTION] if settings.attention == "flash" else [])], requirements)
    versions = next(parse_requirement(each).specifier for each in packages if package_of(each) == "transformers")
    targets = settings.lora_targets or ""
    name = "pipeline" if model.is_pipeline else "train" if settings.trains else "generate"
    return templates.get_template(f"{name}.py.jinja").render(
        vars(settings),
        model=model.name,
        packages=packages,
        is_transformers_4=_is_before_5(versions),
        gpus=gpu_count,
        trains=settings.trains,
        is_encoder=settings.is_encoder,
        loader=HEADS.get(settings.head or ""),
        attention=ATTENTIONS.get(settings.attention or ""),
        optimizer=OPTIMIZERS.get(settings.optimizer or ""),
        quantize="4bit" if settings.task == "qlora" and not model.is_quantized else settings.quantize,
        lora_targets=targets if targets == "all-linear" else [each.strip() for each in targets.split(",")],
    )


def serving_flags(model: Model, settings: Settings, gpu_count: int) -> list[list[str]]:
    """Return each flag of `vllm serve` for these settings, with its value. The first names the model."""
    values = {
        "--model": model.name,
        "--max-model-len": settings.length,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
        "--max-num-seqs": settings.batch,
        "--tensor-parallel-size": gpu_count > 1 and gpu_count,
        "--dtype": settings.dtype,
        "--quantization": settings.quantize != "off" and settings.quantize,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto" and settings.kv_cache_dtype,
        "--limit-mm-per-prompt": settings.images and json.dumps({"image": settings.images, "video": 0, "audio": 0}),
    }
    flags = [[name, str(value)] for name, value in values.items() if value]
    return [*flags, ["--language-model-only"]] if settings.images == 0 else flags


def _is_before_5(versions: SpecifierSet) -> bool:
    """Return whether a requirement holds transformers to a version 4, whose arguments have other names."""
    highest = (each for each in versions if each.operator in ("==", "~=", "<=", "<"))
    return any(each.version.startswith("4") or (each.operator == "<" and "5.0" not in each) for each in highest)


def _literal(value: str | list[str]) -> str:
    """Return a Python literal in ASCII, in double quotes where that needs no escapes."""
    return json.dumps(value) if "\\" not in json.dumps(value) else ascii(value)
