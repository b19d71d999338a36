"""Create the contents of a run's temporary folder, and the job that its processes read.

The folder gets a link to this package, the events file, a scratch folder and a sitecustomize.py. That hook goes on
PYTHONPATH, so that every Python that the program starts joins the run and is measured too.
"""

from __future__ import annotations

import sys
import uuid
from dataclasses import replace
from pathlib import Path

from memcases import processes
from memcases.environments.interpreters import Interpreter
from memcases.environments.native_build import KEEPER, backend_for
from memcases.errors import CannotJudge
from memcases.hardware import MOST_IN_A_NODE, USUAL_NODE
from memcases.protocol.job import Job
from memcases.runner.plan.launches import Launch
from memcases.runner.plan.placeholders import parse_placeholders

PACKAGE = Path(__file__).resolve().parents[2]

# Any Python may run this hook, 2.7 included. It ends by importing the sitecustomize that it shadows.
_HOOK = """\
import sys

sys.path[:] = [path for path in sys.path if path != {hook_folder!a}]
if sys.version_info >= (3, 8):
    sys.path.insert(0, {folder!a})
    try:
        from memcases.startup.main import join_job
    finally:
        del sys.path[0]
    join_job({folder!a})
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    sys.modules["sitecustomize"] = ours
    if "sitecustomize" not in str(error):
        raise
"""
_BUILDER = (
    "import sys; sys.path[:] = {path!a}; "
    "from memcases.environments.native_build import tell_backend; tell_backend(sys.argv[1])"
)


def lay_out(launch: Launch, interpreter: Interpreter, folder: Path) -> Job:
    """Fill `folder`, build the virtual GPU's library if needed, and return the launch's job, not yet written."""
    options, chosen = launch.options, launch.machine
    gpus = chosen.gpus
    if gpus and gpus.count > (USUAL_NODE if options.ranks else MOST_IN_A_NODE):
        gpus = replace(gpus, count=USUAL_NODE)
    command = list(launch.command) or [str(interpreter.path), str(launch.script), *options.arguments]
    job = Job(
        folder=str(folder),
        script=None if launch.command or options.ranks else str(launch.script),
        arguments=list(options.arguments),
        parameters=dict(launch.parameters),
        gpu=chosen.kind,
        gpus=gpus,
        gpu_count=chosen.describe().count,
        ranks=options.ranks,
        rank_command=command if options.ranks else [],
        live_ranks=None if options.live_ranks == "all" else [0, *map(int, options.live_ranks.split(","))],
        nccl_buffers=options.nccl_buffers,
        backend_builder=[sys.executable, "-I", "-c", _BUILDER.format(path=sys.path)],
        stand_ins=parse_placeholders(options.stand_ins),
        refuse_unknown=options.refuse_unknown,
        variation=launch.variation,
        steps=options.steps,
        skip_to=str(options.skip_to) if options.skip_to else None,
        shortens=launch.shortens,
        full_calls=sorted(launch.full_calls),
        full_from=launch.full_from,
        has_timeout=options.timeout is not None,
        is_seeded=chosen.kind == "virtual" and not launch.target.as_case(),
        no_weights=options.no_weights,
        is_trial=launch.is_trial,
        keeps_files=bool(options.write),
        allow_uploads=options.allow_uploads,
        eager=options.eager,
        snapshot=options.snapshot,
    )
    # The measured interpreters get this package alone, without the packages installed beside it.
    (folder / "memcases").symlink_to(PACKAGE)
    job.scratch.mkdir()
    job.events.touch()
    job.hook.parent.mkdir()
    job.hook.write_text(_HOOK.format(folder=job.folder, hook_folder=str(job.hook.parent)), encoding="ascii")
    inherited = {"PYTHONPATH": str(job.hook.parent), processes.MARK: uuid.uuid4().hex}
    if chosen.kind != "virtual" or (launch.command and not interpreter.torch_folder):
        return replace(job, inherited=inherited)
    if not interpreter.torch_folder:
        raise CannotJudge(f"virtual GPUs need torch, and {interpreter.path} has none. Add --with torch.")
    backend = backend_for(interpreter.torch_folder)
    # The dynamic loader splits LD_PRELOAD at spaces too.
    if " " not in job.folder:
        (folder / KEEPER).symlink_to(Path(backend.library).with_name(KEEPER))
        inherited |= {"LD_PRELOAD": str(folder / KEEPER), "MEMCASES_HOOK": str(job.hook.parent)}
    return replace(job, backend=backend, inherited=inherited)
