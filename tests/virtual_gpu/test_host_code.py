"""An extension that has no adapter, through its own host code. Its sizes follow from programs/extension.cpp."""

import subprocess
from pathlib import Path

import pytest

from memcases.environments.null_cuda_build import header_flags, runtime_headers
from memcases.sizes import MiB
from memcases.virtual_gpu.null_cuda.reach import parameter_types

PROGRAMS = Path(__file__).parent / "programs"


def torch_of(python):
    return next(Path(python).parents[1].glob("lib/*/site-packages/torch"))


@pytest.fixture(scope="module", params=["reported_python", "current_python"])
def checks(request, run_checks, tmp_path_factory):
    python, folder = request.getfixturevalue(request.param), tmp_path_factory.mktemp("extension")
    torch, is_old = torch_of(python), request.param == "reported_python"
    flags = ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0"] if is_old else ["-std=c++20"]
    flags += ["-shared", "-fPIC", "-w", f"-I{torch / 'include'}", *header_flags(runtime_headers(torch), folder)]
    libraries = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    subprocess.run(["g++", *flags, PROGRAMS / "extension.cpp", *libraries, "-o", folder / "ours.so"], check=True)
    return run_checks("host_code.py", python, "--gpu", "2xT4-16GB", "--", folder / "ours.so")


def test_what_it_allocates_is_counted_to_the_byte_on_its_own_gpu(checks):
    rows = 1000_001 * 4
    assert checks["counted"] == [2 * rows, (1 + 1 + 2 + 3) * rows, 0, "cuda:1", 0]


def test_its_oom_is_torchs_and_leaves_nothing_behind(checks):
    error, left = checks["too_large"]
    assert error.startswith("OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB")
    assert left == 0


def test_what_a_kernel_could_have_written_is_unknown_and_nothing_else(checks):
    found = dict(checks["written"])
    assert found.pop("in their place") == [True] * 8
    assert found.pop("with unknown arguments") == [False]
    assert len(found) == 8
    assert found == dict.fromkeys(found, [False, True])  # noqa: RUF024


def test_nested_tensors_drop_known_padding_and_keep_unknown_padding(checks):
    peaks = checks["padded"]
    assert peaks["unknown"] == peaks["full"] > 1.5 * peaks["half"]


def test_its_reads_of_unknown_data_make_the_verdict_unknown(checks):
    assert checks["reads_of_known_data"] == {"answer": [7, 3], "warned": {}}
    assert "host-code-read" not in checks["read_by_python"]["warned"]
    assert "host_code.py:" in checks["read_by_item"]["warned"]["host-code-read"]
    assert "host_code.py:" in checks["read_by_memcpy"]["warned"]["host-code-read"]
    assert checks.run["verdict"] != "fits"


def test_cuda_malloc_takes_whole_pages_of_the_gpu_and_its_failure_cannot_be_ignored(checks):
    taken, left, error = checks["from_cuda_malloc"]
    assert (taken, left) == (100 * MiB, 0)
    assert "CUDA out of memory. An extension asked cudaMalloc for 1024.00 GiB of GPU 0" in error
    assert checks.run["metrics"]["gpu1.cuda_malloc"] == checks.run["usable"][0] - checks.run["usable"][1] == 100 * MiB


def test_it_sees_the_current_stream(checks):
    inside, stream, outside = checks["streams"]
    assert inside == stream != outside == 0


def test_what_cannot_run_stops_by_name_even_if_its_error_is_ignored(checks):
    found = checks["refusals"]
    assert all(said.startswith("Unmodelled: ") for said in found.values())
    assert "doesn't model cudaIpcOpenMemHandle" in found["function"]
    assert "doesn't model cudnnCreate, which ours.so calls" in found["library"]
    assert "doesn't model cudnnCreate, which ours.so calls" in found["in backward"]
    assert "has a CUDA runtime of its own linked in" in found["own runtime"]


def test_nvmls_c_library_agrees_with_torch(checks):
    codes, from_nvml, from_torch = checks["nvml"]
    assert (codes, from_nvml) == ([0, 0, 0], from_torch)


def test_torchs_profiler_is_not_taken_for_an_extension(checks):
    assert checks["profiled"] is True


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("_Z4nonev", []),
        (
            "_ZN12_GLOBAL__N_14scanIfLi4EEEvPKT_St4pairIiS1_Em",
            ["float const*", "std::pair<int, float>", "unsigned long"],
        ),
        ("_Z4callPFviiEPi", ["void (*)(int, int)", "int*"]),
        ("plain", None),
    ],
)
def test_a_kernels_name_gives_its_parameters(name, types):
    assert parameter_types(name.encode()) == types
