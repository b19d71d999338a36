"""A model of transformers' or a pipeline of diffusers', as its config describes it. Start with `find_model`."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memcases import limits
from memcases.errors import BadInput
from memcases.targets.hub import read_hub_file

# What a model is loaded to do, and the class of transformers' that loads it so.
HEADS = {
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "image-text": "AutoModelForImageTextToText",
    "classification": "AutoModelForSequenceClassification",
    "masked-lm": "AutoModelForMaskedLM",
}
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_ENCODERS = (
    *("Model", "ForMaskedLM", "ForPreTraining"),
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"),
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Model:
    """A model's name and config."""

    # What `from_pretrained` takes: a name on the hub, or a folder's absolute path.
    name: str
    # config.json, or a pipeline's model_index.json.
    config: dict[str, Any]
    is_pipeline: bool = False

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    @property
    def head(self) -> str | None:
        """The key of HEADS that suits its architecture, or None if it takes no text or has no architecture."""
        names = self.config.get("architectures")
        name = str(names[0]) if isinstance(names, list) and names else ""
        if "vision_config" in self.config:
            return "image-text" if name.endswith("ForConditionalGeneration") else None
        if name.endswith(("ForCausalLM", "LMHeadModel")):
            return "causal-lm"
        if "vocab_size" not in self.config or {"num_mel_bins", "conv_dim"} & self.config.keys():
            return None
        if name.endswith("ForConditionalGeneration"):
            return "seq2seq-lm"
        return "classification" if name.endswith(_ENCODERS) else None

    @property
    def context(self) -> int | None:
        """How many tokens it was made for, if its config says."""
        sizes = (self._text_config.get(key) for key in ("max_position_embeddings", "n_positions"))
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)

    @property
    def heads(self) -> int | None:
        """How many attention heads it has, if its config says."""
        counts = (self._text_config.get(key) for key in ("num_attention_heads", "n_head"))
        return next((count for count in counts if isinstance(count, int) and count > 0), None)

    @property
    def can_exceed_context(self) -> bool:
        """Whether its positions are rotary. A table of positions ends, and only a real GPU would notice that."""
        return any("rope" in key or "rotary" in key for key in self._text_config)

    @property
    def has_experts(self) -> bool:
        return any("experts" in key and value for key, value in self._text_config.items())

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config") or self._text_config.get("quantization_config"))

    @property
    def lacks_processor(self) -> bool:
        folder = Path(self.name)
        return folder.is_absolute() and not any((folder / name).exists() for name in _PROCESSOR_FILES)

    @property
    def _text_config(self) -> dict[str, Any]:
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config


def find_model(text: str) -> Model:
    """Return the model that `text` names: a folder, the config in one, or a name on the hub."""
    path = Path(text)
    if path.name in ("config.json", "model_index.json") and os.path.isfile(text):  # noqa: PTH113 (never raises)
        text = str(path.parent)
    is_folder = os.path.isdir(text)  # noqa: PTH112 (never raises)
    if not is_folder and (os.path.lexists(text) or not _HUB_NAME.fullmatch(text)):
        raise BadInput(f"{text!r} is neither a model's folder nor a name on the hub, such as Qwen/Qwen3-8B.")
    name = str(Path(text).resolve()) if is_folder else text
    config = _read_config(name, "config.json", is_folder)
    if config and "model_type" in config:
        return Model(name, config)
    if index := _read_config(name, "model_index.json", is_folder):
        return Model(name, index, is_pipeline=True)
    raise BadInput(
        f"{text} has neither transformers' config.json, with a model_type, nor diffusers' model_index.json. "
        "For an adapter or a GGUF file, name the model that it was made from."
    )


def _read_config(model: str, name: str, is_folder: bool) -> dict[str, Any] | None:
    if is_folder:
        content = limits.CONFIG.read_bytes(Path(model, name)) if Path(model, name).is_file() else None
    else:
        content = read_hub_file(model, name)
    if content is None:
        return None
    try:
        if isinstance(config := json.loads(content), dict):
            return config
    except (ValueError, RecursionError):
        pass
    raise BadInput(f"the {name} of {model} is not a JSON object. Fix it, or download it again.")
