"""Run one of our programs through the runner, as `memcases run` runs a user's script."""

from __future__ import annotations

from dataclasses import replace

from fidelity import PROGRAMS
from fidelity.recordings import Recording
from fidelity.stacks import STACKS
from memcases.environments.venvs import resolved_environment
from memcases.errors import CannotJudge
from memcases.hardware import GpuModel, GpuSpec, parse_gpus, unlisted_gpu
from memcases.results.run import Run
from memcases.runner.execute.single_run import measure
from memcases.runner.plan.gpu_choice import ChosenGpus
from memcases.runner.plan.launches import plan
from memcases.runner.plan.options import Options
from memcases.targets.catalog import Script


def interpreter(stack: str, *, whole: bool = False) -> str:
    return str(resolved_environment(STACKS[stack], f"the stack {stack!r}", whole=whole))


def interpreter_like(real: Recording) -> str:
    """One with the libraries that a recording was made with."""
    pins = [f"{name}=={version.partition('+')[0]}" for name, version in real.versions.items()]
    return str(resolved_environment(replace(STACKS["current"], requirements=pins), "a recording's libraries"))


def run_program(command: str, python: str, gpu: str | GpuModel) -> Run:
    """`command` is a program's name and its arguments. Running out of memory is a result; anything else is not."""
    name, *arguments = command.split()
    options = Options(python=python, gpu=gpu if isinstance(gpu, str) else "none", arguments=arguments, every_step=True)
    if isinstance(gpu, str) and gpu != "none" and (count := parse_gpus(gpu).count) > 1:
        options = replace(options, ranks=count, live_ranks="0")
    (launch,) = plan(Script(PROGRAMS / f"{name}.py"), options)
    if isinstance(gpu, GpuModel):
        launch = replace(launch, machine=ChosenGpus("virtual", GpuSpec(gpu, 1)))
    run = measure(launch)
    if run.outcome not in ("completed", "oom"):
        raise CannotJudge(f"{command} failed with {run.gpu}: {run.error}")
    return run


def run_like(real: Recording, python: str) -> Run:
    """Trace a recorded program on a virtual GPU of the same size and make."""
    name, total, major, minor, multiprocessors = real.records["card"]
    twin = replace(unlisted_gpu(name, total, (major, minor)), multiprocessors=multiprocessors)
    return run_program(f"traced {real.command}", python, twin)
