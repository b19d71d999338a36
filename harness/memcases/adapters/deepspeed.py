"""DeepSpeed: patches for its launcher, the optimizers that it would compile with nvcc, norms, steps and checkpoints.

ZeRO itself is Python over torch.distributed, and runs unchanged. deepspeed_roles.py says what its memory is for.
"""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Sequence

from memcases.adapters import when_imported
from memcases.errors import Unmodelled
from memcases.profiler.profiler import Profiler
from memcases.protocol.job import too_many_ranks
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.unsupported import refusal
from memcases.virtual_gpu.distributed.launcher import launch, starting_command

_NO_UPDATE = "DeepSpeed's optimizer on the host keeps its state there, but leaves the weights as they are."
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")
# The functions of runtime/utils.py that take or return a norm that DeepSpeed goes on to compare.
_WITH_NORMS = ("is_invalid_grad_norm", "get_global_norm", "get_global_norm_of_tensors", "get_norm_with_moe_layers")


@when_imported("deepspeed.launcher.runner")
def _replace_launcher(module: ModuleType, profiler: Profiler) -> None:
    """Start the ranks with our launcher. DeepSpeed's starts every rank, and logs in to the other nodes to do so."""
    job = profiler.job

    def main(args: Sequence[str] | None = None) -> None:
        assert job.gpus
        asked = module.parse_args(args)
        if asked.autotuning:
            raise Unmodelled("DeepSpeed's autotuner goes by speed, which virtual GPUs don't have. Use memcases fit.")
        nodes = _gpus_by_node(module, asked, job.gpus.count)
        per_node, size = len(nodes[0]), sum(map(len, nodes))
        if size > job.gpu_count or per_node > job.gpus.count:
            raise Unmodelled(too_many_ranks(size, per_node, job))
        if size != per_node * len(nodes):
            raise Unmodelled("the virtual GPU doesn't model nodes with different numbers of ranks. Give --num_gpus.")
        if (len(nodes) > 1 or asked.force_multi) and not getattr(asked, "no_ssh", False):
            _export_to_nodes(module, asked.launcher.lower(), profiler)
        os.environ.update(CUDA_VISIBLE_DEVICES=",".join(map(str, nodes[0])), LOCAL_SIZE=str(per_node))
        python = [] if asked.no_python else [sys.executable, "-u", *(["-m"] if asked.module else [])]
        rank = [] if asked.no_local_rank else ["--local_rank=${local_rank}"]
        start = starting_command([*python, asked.user_script, *rank, *asked.user_args])

        def start_on_node(variables: dict[str, str]) -> Any:
            return start({**variables, "CROSS_RANK": variables["GROUP_RANK"], "CROSS_SIZE": str(len(nodes))})

        if not launch(job, start_on_node, size, per_node):
            raise SystemExit(1)

    if job.gpu == "virtual":
        vars(module)["main"] = main


def _gpus_by_node(runner: ModuleType, asked: Any, gpus: int) -> list[list[int]]:
    """Return each node's GPUs as the launcher chooses them, except that --num_nodes needs no hostfile."""
    hosts = runner.fetch_hostfile(asked.hostfile) if Path(asked.hostfile).is_file() else None
    include, visible = asked.include, os.environ.get("CUDA_VISIBLE_DEVICES")
    if not hosts and visible and not (include or asked.exclude or asked.num_nodes > 1 or asked.num_gpus > 0):
        include = f"localhost:{visible}"
    hosts = hosts or {f"node-{node}" if node else "localhost": gpus for node in range(max(1, asked.num_nodes))}
    nodes = list(runner.parse_inclusion_exclusion(hosts, include, asked.exclude).values())
    nodes = nodes[: asked.num_nodes] if asked.num_nodes > 0 else nodes
    return [list(range(asked.num_gpus)) if asked.num_gpus > 0 else chosen for chosen in nodes]


def _export_to_nodes(runner: ModuleType, launcher: str, profiler: Profiler) -> None:
    """Give the ranks the allocator's settings as other nodes get them: ssh and Open MPI don't pass on the shell's."""
    exported = _exported(runner)
    for name in _ALLOCATOR_VARIABLES if launcher in ("pdsh", "openmpi") else ():
        if os.environ.pop(name, None) and name not in exported:
            profiler.assume(
                "deepspeed-variables",
                f"DeepSpeed's {launcher} launcher doesn't pass {name} on to the nodes, so it was left out. Put it in "
                "the file .deepspeed_env.",
            )
    os.environ.update(exported)


def _exported(runner: ModuleType) -> dict[str, str]:
    """Return the variables that .deepspeed_env gives a multi-node job. They may include the allocator's settings."""
    files = (Path(folder, runner.DEEPSPEED_ENVIRONMENT_NAME) for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS)
    lines = (line.partition("=") for file in files if file.is_file() for line in file.read_text().splitlines())
    return {name.strip(): value.strip().strip("\"'") for name, equals, value in lines if equals}


@when_imported("deepspeed.ops.op_builder.builder")
def _compile_nothing(module: ModuleType, profiler: Profiler) -> None:
    """Mock the optimizers' kernels (csrc/adam, lion and adagrad), which work in place on state that Python makes."""
    devices = profiler.gpus
    if not isinstance(devices, VirtualDevices):
        return
    import torch

    from memcases.virtual_gpu.values.known_values import KnownValues

    values, load = KnownValues(devices), module.OpBuilder.load

    def update_on_gpu(chunk: int, skip: Any, tensors: Sequence[Sequence[Any]], *settings: Any) -> None:
        _gradients, *written = tensors
        for each in written:
            for tensor in each:
                values.forget(tensor)

    def update_on_host(*arguments: Any) -> None:
        profiler.assume("deepspeed-host-optimiser", _NO_UPDATE)

    def load_mock(builder: Any, *arguments: Any, **keywords: Any) -> Any:
        place, _, rule = builder.name.partition("_")
        if place == "fused" and rule in ("adam", "lion"):
            return SimpleNamespace(**{f"multi_tensor_{rule}": update_on_gpu})
        if place == "cpu" and rule in ("adam", "lion", "adagrad"):
            return _HostOptimizer(rule, update_on_host, functools.partial(_refuse_op, profiler))
        if builder.name == "utils":
            return load(builder, *arguments, **keywords)
        return _refuse_op(profiler, builder.name)

    module.OpBuilder.load = load_mock
    # Importing DeepSpeed asks nvcc for its version. Where these kernels run, it is the one that torch was built with.
    toolkit = tuple(int(part) for part in (torch.version.cuda or "12.0").split(".")[:2])
    vars(module)["installed_cuda_version"] = lambda name="": toolkit


def _refuse_op(profiler: Profiler, name: str) -> Any:
    advice = "Offload to the CPU in place of NVMe, which takes no more of the GPU." if name == "async_io" else ""
    refusal(
        profiler.assume,
        f"DeepSpeed's op {name}",
        advice or "It has to be compiled. Turn off the feature that needs it.",
    )()


class _HostOptimizer:
    """A mock of csrc/adam/cpu_adam.cpp and its like, as built for a processor that has every feature."""

    def __init__(self, rule: str, update: Callable[..., None], refuse: Callable[[str], Any]) -> None:
        self._refuse = refuse
        for name in (f"create_{rule}", f"destroy_{rule}"):
            setattr(self, name, lambda *arguments: 0)
        for name in ("update", "update_copy", "update_scaled", "update_scaled_copy", "rollback"):
            setattr(self, f"{rule}_{name}", update)
        self.adam_copy_supported = self.adam_grad_scale_supported = lambda: True
        # This is eight AVX-512 vectors.
        self.adam_block_numel = lambda: 128

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: self._refuse(name)


@when_imported("deepspeed.runtime.utils")
def _take_norms_as_finite(module: ModuleType, profiler: Profiler) -> None:
    """Give each unknown norm the placeholder value that reading it would. DeepSpeed compares norms as tensors."""
    devices = profiler.gpus
    if not isinstance(devices, VirtualDevices):
        return
    import torch

    from memcases.virtual_gpu.values.known_values import KnownValues
    from memcases.virtual_gpu.values.placeholders import Placeholders

    values = KnownValues(devices)
    placeholders = Placeholders(devices, values)

    def fill_in(norm: Any) -> Any:
        if torch.is_tensor(norm) and norm.numel() == 1 and norm.is_floating_point() and not values.known(norm):
            values.write(norm, placeholders.read("a norm", norm))
        return norm

    def filling_in(function: Callable[..., Any]) -> Callable[..., Any]:
        takes_norm = function.__name__.startswith("is_")

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return fill_in(function(*(map(fill_in, arguments) if takes_norm else arguments), **keywords))

        return call

    for name in _WITH_NORMS:
        if hasattr(module, name):
            setattr(module, name, filling_in(getattr(module, name)))


@when_imported("deepspeed.runtime.engine")
def _load_without_mirrored_shards(module: ModuleType, profiler: Profiler) -> None:
    """Let a checkpoint load without the shards of ranks that didn't run. Each rank checks all, but reads its own."""
    engine = module.DeepSpeedEngine
    find_names = engine._get_mp_rank_zero_checkpoint_names

    @functools.wraps(find_names)
    def find_saved(*arguments: Any, **keywords: Any) -> list[str]:
        names: list[str] = find_names(*arguments, **keywords)
        saved = [name for name in names if Path(name).exists()]
        if not (saved and profiler.world and len(profiler.world.live()) < profiler.world.size):
            return names
        return [name if name in saved else saved[0] for name in names]

    engine._get_mp_rank_zero_checkpoint_names = find_saved
