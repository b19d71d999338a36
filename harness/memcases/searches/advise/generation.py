"""The fixes for generating: chunked prefill and a quantized KV cache for transformers, and VAE tiling for diffusers."""

from __future__ import annotations

from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import depends, differs
from memcases.searches.advise.source_edits import Inapplicable

# The first versions of transformers with `prefill_chunk_size`, and with a cache that hqq quantizes.
_CHUNKS_FROM, _QUANTIZES_FROM = [4, 52], [4, 42]
_CHUNK = 1024


def chunked_prefill(draft: Draft, level: int) -> Applied:
    _pass_to_generate(draft, _CHUNKS_FROM, prefill_chunk_size=str(_CHUNK))
    if max(each.length for each in draft.program.survey.forwards) <= _CHUNK:
        raise Inapplicable(f"The first prompt has no more than {_CHUNK:,} tokens.")
    reason = "the model must give the same logits for a prompt that reaches its KV cache in parts"
    return Applied(f"prefill in chunks of {_CHUNK:,}", depends(reason))


def quantized_cache(draft: Draft, level: int) -> Applied:
    # Its name is in capitals until the caches were rewritten.
    backend = "hqq" if draft.program.survey.transformers >= [4, 56] else "HQQ"
    device = "" if backend == "hqq" else ', "device": "cuda"'
    config = f'{{"backend": "{backend}", "nbits": 4, "axis_key": 1, "axis_value": 1{device}}}'
    _pass_to_generate(draft, _QUANTIZES_FROM, cache_implementation='"quantized"', cache_config=config)
    draft.require("hqq")
    return Applied("4-bit KV cache", differs("older tokens' keys and values are rounded to 4 bits"))


def vae_tiling(draft: Draft, level: int) -> Applied:
    pipeline = draft.program.pipeline
    if pipeline.is_tiled is not False:
        raise Inapplicable("Its VAE is tiled already." if pipeline.is_tiled else "It has no VAE that can be tiled.")
    binding = draft.binding(pipeline.model)
    binding.source.insert_after(binding.statement, f"{binding.name}.vae.enable_tiling()")
    return Applied("VAE tiling", differs("large images are decoded in tiles, which are blended at their seams"))


def _pass_to_generate(draft: Draft, since: list[int], **keywords: str) -> None:
    survey = draft.program.survey
    calls = dict.fromkeys(filter(None, (draft.call(each.stack, "generate") for each in survey.forwards)))
    if not calls or not any(model.generates for model in survey.models):
        raise Inapplicable("No line of yours calls transformers' generate().")
    if survey.transformers < since:
        raise Inapplicable(f"It came with transformers {since[0]}.{since[1]}.")
    for source, call in calls:
        if given := [each.arg for each in call.keywords if each.arg in keywords]:
            raise Inapplicable(f"The call sets {given[0]} already.")
        for name, value in keywords.items():
            source.set_keyword(call, name, value)
