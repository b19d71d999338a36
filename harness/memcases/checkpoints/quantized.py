"""The tensors that a quantized checkpoint from transformers has, worked out from its config alone.

For most methods they are those of the layers that transformers' own quantizer puts in the model. bitsandbytes' follow
its `_save_to_state_dict` and `QuantState.as_dict`, and MXFP4's the blocks of gpt-oss.
"""

from __future__ import annotations

import array
import copy
import json
import re
from typing import Any, Mapping, Sequence

from memcases.checkpoints.sparse_checkpoint import StoredTensor, saved_tensors

# How many weights share a scale, and how many of those share a scale of their own under double quantization.
_BLOCK, _NESTED_BLOCK = 64, 256
_MXFP4_BLOCK = 32
# The methods whose layers have the very tensors that a checkpoint has for them.
_STORED_AS_BUILT = ("compressed-tensors", "fp8", "gptq", "awq")


def method_of(settings: Mapping[str, Any]) -> str:
    """Return the name of the method in a config's `quantization_config`."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(getattr(method := settings.get("quant_method"), "value", method))


def as_stored(
    skeleton: Any, settings: Mapping[str, Any], dtype: Any, spared: Sequence[str], device_map: Any
) -> dict[str, Any] | None:
    """Return the tensors of a model's checkpoint, or None if they can't be worked out. This modifies `skeleton`.

    `skeleton` is the model without data, `settings` its `quantization_config`, and `dtype` the weights' dtype before
    quantization. `spared` names the modules that stay in float32. Some methods choose their layers by `device_map`.
    """
    method, settings = method_of(settings), copy.deepcopy(dict(settings))
    if method == "bitsandbytes":
        return _in_bitsandbytes(skeleton, settings, dtype, spared)
    if method == "mxfp4":
        return _in_mxfp4(skeleton, settings)
    try:
        return _as_built(skeleton, settings, device_map) if method in _STORED_AS_BUILT else None
    except ImportError:
        # Loading will say which package to install.
        return None


def has_plain_experts(plain: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Return whether a quantizer left a stack of experts as it was. The checkpoint may have each of them quantized."""
    return any(".experts." in name and each.dim() == 3 and stored.get(name) is each for name, each in plain.items())


def _as_built(skeleton: Any, settings: dict[str, Any], device_map: Any) -> dict[str, Any]:
    import torch
    from transformers.quantizers import AutoHfQuantizer

    shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer.validate_environment(device_map=device_map, torch_dtype=None, from_tf=False, from_flax=False)
    # On a GPU that is too old for the method, loading unpacks the weights. They are stored packed all the same.
    quantizer.quantization_config.dequantize = False
    with torch.device("meta"):
        quantizer.preprocess_model(model=skeleton, device_map=device_map, config=skeleton.config)
    stored = saved_tensors(skeleton)
    for name, tensor in stored.items():
        path, _, own_name = name.rpartition(".")
        if own_name == "weight_shape":
            stored[name] = _with_values(tensor, shapes[f"{path}.weight"])
        elif own_name.endswith("g_idx") and tensor.numel():
            # Each input column's group. A real checkpoint may have them in another order.
            layer = skeleton.get_submodule(path)
            size = getattr(layer, "group_size", None) or layer.quantization_scheme.weights.group_size
            stored[name] = _with_values(tensor, [column // size if size > 0 else 0 for column in range(len(tensor))])
    return stored


def _with_values(tensor: Any, values: Sequence[int]) -> StoredTensor:
    return StoredTensor.of(tensor, array.array("q" if tensor.element_size() == 8 else "i", values).tobytes())


def _in_mxfp4(skeleton: Any, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return gpt-oss's tensors. Each row of an expert is in blocks, with 4 bits for a weight and a byte for a block."""
    stored, spared = saved_tensors(skeleton), settings.get("modules_to_not_convert") or ()
    paths = [path for path, module in skeleton.named_modules() if type(module).__name__ == "GptOssExperts"]
    for path in paths:
        if any(re.match(pattern, path) for pattern in spared):
            continue
        for name in (f"{path}.gate_up_proj", f"{path}.down_proj"):
            experts, inputs, outputs = stored.pop(name).shape
            blocks = experts, outputs, inputs // _MXFP4_BLOCK
            stored[f"{name}_blocks"] = _meta_tensor("uint8", *blocks, _MXFP4_BLOCK // 2)
            stored[f"{name}_scales"] = _meta_tensor("uint8", *blocks)
    return stored if paths else None


def _in_bitsandbytes(skeleton: Any, options: dict[str, Any], dtype: Any, spared: Sequence[str]) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    settings = BitsAndBytesConfig.from_dict(options, return_unused_kwargs=False)
    stored = saved_tensors(skeleton)
    for path, layer in _quantized_layers(skeleton, settings, spared):
        shape = layer.out_features, layer.in_features
        if settings.load_in_4bit:
            stored.update({f"{path}.weight{end}": each for end, each in _in_4_bits(shape, settings, dtype).items()})
        elif not settings.llm_int8_has_fp16_weight:
            stored.update(
                {f"{path}.weight": _meta_tensor("int8", *shape), f"{path}.SCB": _meta_tensor("float32", shape[0])}
            )
    return stored


def _quantized_layers(skeleton: Any, settings: Any, spared: Sequence[str]) -> list[tuple[str, Any]]:
    from transformers import integrations

    try:
        from transformers.quantizers.base import get_keys_to_not_convert
    except ImportError:  # Before transformers 5.
        get_keys_to_not_convert = integrations.get_keys_to_not_convert
    skipped = settings.llm_int8_skip_modules
    skipped = [*(get_keys_to_not_convert(skeleton) if skipped is None else skipped), *spared]
    integrations.replace_with_bnb_linear(skeleton, modules_to_not_convert=skipped, quantization_config=settings)
    return [(path, each) for path, each in skeleton.named_modules() if type(each).__module__.startswith("bitsandbytes")]


def _in_4_bits(shape: tuple[int, int], settings: Any, dtype: Any) -> dict[str, Any]:
    """Return the tensors of one 4-bit weight, by the suffix that follows the weight's own name."""
    count, kind = shape[0] * shape[1], settings.bnb_4bit_quant_type
    storage = _meta_tensor(str(getattr(settings, "bnb_4bit_quant_storage", "uint8")), 0)
    blocks = -(-count // _BLOCK)
    state = {"quant_type": kind, "blocksize": _BLOCK, "dtype": str(dtype).rpartition(".")[2], "shape": shape}
    stored = {
        "": storage.new_empty(-(-count // (2 * storage.element_size())), 1),
        ".absmax": _meta_tensor("float32", blocks),
        ".quant_map": _meta_tensor("float32", 16),
    }
    if settings.bnb_4bit_use_double_quant:
        state.update(nested_blocksize=_NESTED_BLOCK, nested_dtype="float32", nested_offset=0.0)
        stored[".absmax"] = _meta_tensor("uint8", blocks)
        stored[".nested_absmax"] = _meta_tensor("float32", -(-blocks // _NESTED_BLOCK))
        stored[".nested_quant_map"] = _meta_tensor("float32", 256)
    text = json.dumps(state).encode()
    return {**stored, f".quant_state.bitsandbytes__{kind}": StoredTensor("U8", [len(text)], len(text), text)}


def _meta_tensor(dtype: str, *shape: int) -> Any:
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype.rpartition(".")[2]), device="meta")
