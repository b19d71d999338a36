"""Describes a model for `advise`'s fixes: its repeated blocks, its dtype and what its library can do for it."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Iterator

from memcases.protocol.trials import Model, Place

_SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


def describe(torch: Any, module: Any, made_at: Callable[[Any], list[Place]], names: list[str]) -> Model:
    nn, modules = torch.nn, dict(module.named_modules())
    sizes: Counter[str] = Counter()
    for parameter in module.parameters():
        sizes[str(parameter.dtype).rpartition(".")[2]] += parameter.numel() * parameter.element_size()
    kinds = {kind.__name__ for each in modules.values() for kind in type(each).__mro__}
    model = Model(
        kind=type(module).__name__,
        made=made_at(module),
        names=names,
        dtype=sizes.most_common(1)[0][0],
        size=sum(sizes.values()),
        stacks=[path(name) for name in _block_lists(nn, module, "")],
        is_sequence_first=any(vars(each).get("batch_first") is False for each in modules.values()),
        is_spread=any(vars(each).get("hf_device_map") for each in modules.values()),
        is_sharded=bool(kinds.intersection(_SHARDED)),
    )
    chains = [name for name, each in modules.items() if type(each) is nn.Sequential and len(each)]
    if chains:
        name = max(chains, key=lambda each: len(modules[each]))
        weights = [_parameter_count(link) for link in modules[name]]
        model.chain, model.links, model.largest_link = path(name), len(weights), weights.index(max(weights))
    for name, each in modules.items():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(each).__mro__):
            model.pretrained, model.loaded = path(name), made_at(each)
            model.can_checkpoint = bool(getattr(each, "supports_gradient_checkpointing", False))
            break
    return model


def _block_lists(nn: Any, module: Any, name: str) -> Iterator[str]:
    """Yield the names of the outermost module lists whose members are of one class and have submodules."""
    children = dict(module.named_children())
    kinds = {type(child) for child in children.values()}
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential)) and len(children) > 1 and len(kinds) == 1
    are_blocks = nn.ModuleList not in kinds and all(list(child.children()) for child in children.values())
    if is_list and are_blocks and _parameter_count(module):
        yield name
        return
    for part, child in children.items():
        yield from _block_lists(nn, child, f"{name}.{part}".lstrip("."))


def _parameter_count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def path(name: str) -> str:
    """Return a module's name as code would write it: `layers.0.mlp` becomes `.layers[0].mlp`."""
    return "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in name.split(".") if part)
