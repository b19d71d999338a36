"""`--gpu real` from end to end, on torch's real allocator under the null driver."""

import os
import random
from pathlib import Path

import pynvml
import pytest

import memcases
from memcases import GiB, MiB
from memcases.allocator.caching import CachingAllocator
from memcases.analysis.block_tracker import follow
from memcases.analysis.snapshots.saved_gpu import read_gpu
from memcases.hardware import USUAL_CONTEXT

REPORT = "2x4GiB@8.0"
LIMIT = 4 * GiB - USUAL_CONTEXT
TWO_LARGE_GPUS = {"NULL_CUDA_CARDS": "2", "NULL_CUDA_TOTAL": str(80 * GiB), "NULL_CUDA_CONTEXT": str(400 * MiB)}

FRAGMENTING = """
    import torch
    from memcases import MiB, phase, record

    def take(size, card=1):
        return torch.empty(size * MiB, dtype=torch.uint8, device=card)

    class Growing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(64, MiB // 4, device=1))

        def forward(self):
            hidden = take(500)
            return take(2000)

    with phase("load"):
        take(100, card=0)
        model = Growing()
        take(3000)
        pinning = take(30)
    record("memory", torch.cuda.mem_get_info(1))
    record("device", torch.cuda.current_device())
    with phase("forward"):
        kept = model()
        model()
"""


def gpu_metrics(run):
    return {name: size for name, size in run["metrics"].items() if "gpu" in name}


def largest(oom):
    return [
        (block["size"], block["role"], block["name"], block["origin"]["line"]) for block in oom["layout"]["largest"]
    ]


def charted(run, card):
    blocks = {number: each["block"] for each in run["timeline_tensors"][card] for number in each["at"]}
    return {number: (block["size"], block["role"], block["origin"]["line"]) for number, block in blocks.items()}


def test_capped_gpus_give_the_same_result_as_the_reports_virtual_ones(run_case, machine, null_python, stack_python):
    machine.add(count=2)
    real = run_case(FRAGMENTING, REPORT, python=null_python, env=TWO_LARGE_GPUS)
    virtual = run_case(FRAGMENTING, REPORT, "--gpu", REPORT, python=stack_python)
    assert (real["outcome"], real["gpu"]["kind"], real["gpu"]["count"]) == ("oom", "real", 2), real["stderr"]
    assert "capped" in real["assumptions"]["cap"]
    assert real["hardware"]["driver"] == "999.1"
    assert real["records"] == virtual["records"] == {"memory": [LIMIT - 3064 * MiB, 4 * GiB], "device": 0}
    assert gpu_metrics(real) == gpu_metrics(virtual)
    for card in ("gpu0", "gpu1"):
        assert real["timeline"][card] == virtual["timeline"][card]
        assert charted(real, card) == charted(virtual, card) != {}
        assert real["peaks"][card]["held"] == virtual["peaks"][card]["held"]
    ours, theirs = real["oom"], virtual["oom"]
    for name in ("device", "requested", "allocated", "reserved", "free", "usable", "cause", "phase"):
        assert ours[name] == theirs[name], name
    assert ours["origin"] == theirs["origin"]
    for name in ("held", "holes"):
        assert ours["layout"][name] == theirs["layout"][name]
    assert ours["layout"]["held"] == {"activations": 2500 * MiB, "parameters": 64 * MiB, "other": 30 * MiB}
    assert largest(ours) == largest(theirs)
    assert [block["shape"] for block in ours["layout"]["largest"][:3]] == [[2000 * MiB], [500 * MiB], [64, MiB // 4]]


ASKING_NVML = """
    import pynvml, torch
    from memcases import GiB, record

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(card)
    held = torch.empty(GiB, dtype=torch.uint8, device=0)
    after = pynvml.nvmlDeviceGetMemoryInfo(card)
    record("seen", [pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetUUID(card), before.free, after.free, after.total])
"""


@pytest.mark.parametrize("stack_python", ["reported_python"], indirect=True)
def test_a_cases_own_nvml_sees_the_picked_gpu_at_its_capped_size(run_case, machine, null_python, tmp_path):
    machine.add(free=GiB)
    machine.add()
    (tmp_path / "bindings").mkdir()
    (tmp_path / "bindings" / "pynvml.py").symlink_to(pynvml.__file__)
    variables = {"PYTHONPATH": str(tmp_path / "bindings"), "STAND_IN_ORDER": "1"}
    run = run_case(ASKING_NVML, "4GiB@8.0", python=null_python, env=variables)
    assert run["records"] == {"seen": [1, machine.uuid(1), 4 * GiB, LIMIT - GiB, 4 * GiB]}, run["stderr"]


def assumed(run):
    """The kernel drops a library's pages whenever the machine is short of memory, which no test can prevent."""
    return set(run["assumptions"]) - {"dropped-pages", "small-install"}


SHARING = """
    import os, time
    import torch
    from memcases import MiB, phase, record

    record("started", torch.cuda.is_initialized())
    with phase("early"):
        torch.empty(900 * MiB, dtype=torch.uint8, device=0)
    with phase("many"):
        for _ in range(30_000):
            torch.empty(512, dtype=torch.uint8, device=0)
    for card, size in ((0, 111), (2, 333)):
        with open(f"{os.environ['STAND_IN_NVML']}/processes{card}", "w") as file:
            file.write(f"0 {os.getpid()} {size} 1 999")
    # Wait until NVML has been asked twice, which shows in the file's time of access: the first may have been half done.
    for _ in range(2):
        os.utime(file.name, (0, time.time()))
        patience = time.monotonic() + 10
        while not os.stat(file.name).st_atime and time.monotonic() < patience:
            time.sleep(0.05)
"""


def test_a_script_gets_nvmls_figures_by_uuid_and_a_bounded_timeline(run_script, machine, null_python):
    machine.add(count=3)
    reordered = {**machine.env, **TWO_LARGE_GPUS, "CUDA_VISIBLE_DEVICES": "2,0", "STAND_IN_ORDER": "20"}
    run = run_script(SHARING, python=null_python, env=reordered)
    assert (run["outcome"], run["gpu"]["kind"], run["gpu"]["count"]) == ("completed", "real", 2), run["stderr"]
    assert (run["metrics"]["gpu0.peak_process"], run["metrics"]["gpu1.peak_process"]) == (333, 111)
    assert run["records"] == {"started": False}
    assert assumed(run) == {"timeline", "peak-gpu0"}
    assert list(run["peaks"]) == ["gpu1"]
    steps, allocated, _ = zip(*run["timeline"]["gpu0"])
    assert list(steps) == sorted(steps)
    assert (steps[-1], max(allocated), allocated[-2]) == (30_002, 900 * MiB, 512)
    assert len(steps) < 700


OWN_HISTORY = """
    import torch
    from memcases import GiB

    held = torch.empty(GiB, dtype=torch.uint8, device=0)
    torch.cuda.memory._record_memory_history(False)
    del held
    torch.empty(100 * GiB, dtype=torch.uint8, device=0)
"""


@pytest.mark.parametrize("stack_python", ["reported_python"], indirect=True)
def test_it_works_from_the_source_tree_without_uv_nox_or_papermill(run_case, machine, null_python, tmp_path):
    """And on a GPU of the report's own size, in a container, under a workload that stops torch's history."""
    absent = tmp_path / "absent"
    absent.mkdir()
    for name in ("uv", "nox", "papermill", "nbformat", "ipykernel", "matplotlib", "pypi_simple"):
        (absent / f"{name}.py").write_text("raise ImportError")
    machine.add(total=4 * GiB)
    (machine.folder / "processes0").write_text("0 4194305 999")  # A process id of the host's, above any of ours.
    variables = {
        "PYTHONPATH": os.pathsep.join([str(absent), str(Path(memcases.__file__).parents[2])]),
        "PATH": "/usr/bin:/bin",
        "UV_OFFLINE": "1",
        "MEMCASES_CACHE": str(tmp_path / "cache"),
        "NULL_CUDA_TOTAL": str(4 * GiB),
    }
    run = run_case(OWN_HISTORY, "4GiB@8.0", "--gpu", "real", python=null_python, env=variables)
    assert (run["outcome"], run["oom"]["cause"], run["oom"]["usable"]) == ("oom", "size", 4 * GiB), run["stderr"]
    assert assumed(run) == {"nvml", "timeline", "peak-gpu0"}
    assert not run["peaks"]
    assert "gpu0.peak_process" not in run["metrics"]
    assert max(point[1] for point in run["timeline"]["gpu0"]) == GiB
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("seed", range(20))
def test_rewinding_any_tail_of_a_history_gives_the_figures_of_its_time(seed):
    chance, allocator = random.Random(seed), CachingAllocator(1 << 40)
    trace, truth, live = [], [], []
    allocator.on_event = lambda action, address, size, *_: trace.append(
        {"action": action, "addr": address, "size": size}
    )
    for _ in range(200):
        if live and chance.random() < 0.45:
            allocator.free(live.pop(chance.randrange(len(live))))
        elif chance.random() < 0.1:
            allocator.empty_cache()
        else:
            # Blocks up to 1 MiB are always split, so what was asked for tells their size.
            live.append(allocator.allocate(chance.randint(1, MiB), 0))
            truth.append([allocator.allocated, allocator.reserved])
    saved = read_gpu(allocator.segments(), trace[chance.randrange(len(trace) // 2) :], None)
    levels = follow(saved.recording)
    points = [
        [levels.allocated[index + 1], levels.reserved[index + 1]]
        for index, event in enumerate(saved.trace.events)
        if event.action == "alloc"
    ]
    assert points
    assert points == truth[-len(points) :]


REFUSED = """
    import torch
    import torch.nn.functional as F
    from memcases import GiB, record
    from memcases.profiler import profiler

    held = torch.empty(2, GiB // 4, device="cuda", requires_grad=True)
    for call in (held.double, lambda: held.softmax(-1), lambda: held.t() @ held[:, :4], lambda: held.sum() + held):
        try:
            call()
        except torch.cuda.OutOfMemoryError:
            record(profiler.active.last_oom.origin.op, True)
    F.dropout(held)
"""


def test_a_real_gpus_oom_names_its_operator(run_case, machine, null_python):
    machine.add()
    run = run_case(REFUSED, "4GiB@8.0", python=null_python)
    assert (run["gpu"]["kind"], run["oom"]["origin"]["op"]) == ("real", "native_dropout"), run["stderr"]
    assert list(run["records"]) == ["empty", "_softmax", "mm", "add"]


TRAINING = """
    import torch
    from memcases import phase

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            up, down = torch.nn.Linear(1000, 3000, bias=False), torch.nn.Linear(3000, 1000, bias=False)
            self.layers = torch.nn.Sequential(up, torch.nn.ReLU(), down)
            self.register_buffer("scale", torch.ones(1000))

        def forward(self, batch):
            return (self.layers(batch) * self.scale).sum()

    def main():
        model = Model().cuda()
        optimiser = torch.optim.Adam(model.parameters(), foreach=False)
        for _ in range({steps}):
            with phase("step"):
                for _ in range(2):
                    model(torch.empty({batch}, 1000, device="cuda")).backward()
                optimiser.step()
                optimiser.zero_grad()
            torch.cuda.reset_accumulated_memory_stats()

    main()
"""
WEIGHTS = 4 * 2 * 1000 * 3000


@pytest.mark.parametrize("batch", [8, 4096], ids=["peak in the optimizer", "peak in backward"])
def test_a_real_gpus_peak_has_the_virtual_gpus_roles(run_case, machine, null_python, stack_python, batch):
    """By the end, the model, its gradients and the optimizer's state have all been freed."""
    machine.add()
    source = TRAINING.format(steps=3, batch=batch)
    real = run_case(source, "4GiB@8.0", python=null_python)
    virtual = run_case(source, "4GiB@8.0", "--gpu", "4GiB@8.0", python=stack_python)
    assert (real["outcome"], real["gpu"]["kind"]) == ("completed", "real"), real["stderr"]
    held, modelled = real["peaks"]["gpu0"]["held"], virtual["peaks"]["gpu0"]["held"]
    assert sum(held.values()) == real["metrics"]["gpu0.peak_allocated"]
    assert min(held["parameters"], held["gradients"], held["optimiser state"] // 2) >= WEIGHTS
    assert held == modelled


LONG_TRAINING = TRAINING.replace("torch.cuda.reset_accumulated_memory_stats()", "")


def test_a_peak_that_recurs_is_found_after_the_history_has_lost_its_start(run_case, machine, null_python):
    machine.add()
    short, long = (
        run_case(LONG_TRAINING.format(steps=steps, batch=4096), "4GiB@8.0", python=null_python) for steps in (3, 900)
    )
    assert "timeline" in long["assumptions"]
    assert long["peaks"]["gpu0"]["held"] == short["peaks"]["gpu0"]["held"]


INFERENCE = """
    import torch

    def main():
        with torch.device("cuda"):
            model = torch.nn.Embedding(4096, 1024)
        with torch.no_grad():
            for length in [8] * 25_000 + [2048]:
                model(torch.empty(length, dtype=torch.int64, device="cuda"))

    torch.cuda.init()
    main()
"""


@pytest.mark.parametrize("stack_python", ["reported_python"], indirect=True)
def test_weights_made_on_the_gpu_before_the_history_and_freed_since_are_parameters(run_case, machine, null_python):
    machine.add()
    run = run_case(INFERENCE, "4GiB@8.0", python=null_python)
    assert run["peaks"]["gpu0"]["held"] == {"parameters": 16 * MiB, "activations": 8 * MiB, "other": 2048 * 8}


PRODUCT = """
    import torch

    matrix = torch.empty(512, 256, device="cuda")
    torch.mm(matrix, matrix.t())
"""


def test_cublass_workspace_is_named_whether_torch_keeps_it_or_not(run_case, machine, null_python):
    """The workspace is PyTorch's default for this GPU, :4096:2:16:8. With no operator known, a result is `other`."""
    machine.add()
    run = run_case(PRODUCT, "4GiB@8.0", python=null_python)
    assert run["peaks"]["gpu0"]["held"] == {"workspaces": (4096 * 2 + 16 * 8) * 1024, "other": MiB + MiB // 2}
