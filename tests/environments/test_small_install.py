"""Environments for virtual GPUs have empty libraries in place of NVIDIA's, and all others have the real ones."""

import json
import subprocess
import sys
import zipfile

import pytest

from memcases import Stack
from memcases.environments.small_install import WHOLE_VARIABLE, left_out
from memcases.environments.venvs import resolved_environment

PYTHON = "{}.{}".format(*sys.version_info)
CUBLAS = 'int cublasCreate_v2(void) { return 0; } const char *cublasGetStatusString(void) { return "real"; }'
EXTENSION = """
int cublasCreate_v2(void), ncclAllReduce(void);
const char *cublasGetStatusString(void);
int multiply(void) { return cublasCreate_v2(); }
int reduce(void) { return ncclAllReduce(); }
const char *explain(void) { return cublasGetStatusString(); }
"""
CALLS = """
import ctypes, importlib.metadata, json, sysconfig
import pure_python
extension = ctypes.CDLL(sysconfig.get_path("purelib") + "/extension/kernels.so")
extension.explain.restype = ctypes.c_char_p
found = [extension.multiply(), extension.reduce(), extension.explain().decode()]
print(json.dumps([*found, importlib.metadata.version("nvidia-cublas-cu12")]))
"""
REAL = [0, 0, "real", "12.1"]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Wheels that are laid out like NVIDIA's, and an extension that links to them. Only cuBLAS versions its symbols."""
    folder = tmp_path_factory.mktemp("wheels")

    def library(name, source, *flags):
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-xnone", *flags, "-o", name]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        return (folder / name).read_bytes()

    def wheel(name, files, requires=()):
        stem = f"{name.replace('-', '_')}-12.1"
        about = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: 12.1",
            *(f"Requires-Dist: {each}" for each in requires),
        ]
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
            archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(about))
            archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
            archive.writestr(f"{stem}.dist-info/RECORD", "")
            for path, content in files.items():
                archive.writestr(path, content)
        return name

    cublas = library("libcublas.so.12", CUBLAS, "-Wl,--default-symver")
    nccl = library("libnccl.so.2", "int ncclAllReduce(void) { return 0; }")
    needed = [
        wheel("nvidia-cublas-cu12", {"nvidia/cublas/lib/libcublas.so.12": cublas}),
        wheel("nvidia-nccl-cu12", {"nvidia/nccl/lib/libnccl.so.2": nccl}),
        wheel("nvidia-cuda-runtime-cu12", {"nvidia/cuda_runtime/lib/libcudart.so.12": "no library"}),
        wheel("nvidia-cublas-tools", {"pure_python.py": ""}),
    ]
    search = "-Wl,-z,now,-rpath,$ORIGIN/../nvidia/cublas/lib:$ORIGIN/../nvidia/nccl/lib"
    kernels = library("kernels.so", EXTENSION, "libcublas.so.12", "libnccl.so.2", search)
    wheel("extension", {"extension/kernels.so": kernels, "extension/empty.so": ""}, needed)
    return folder


@pytest.fixture
def installed(wheels, tmp_path, monkeypatch):
    """Install the extension, and return what its calls give and what they print."""
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\n')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("MEMCASES_CACHE", str(tmp_path / "cache"))

    def install(*more):
        python = resolved_environment(Stack(PYTHON, ["extension", *more]), "an extension")
        finished = subprocess.run([python, "-c", CALLS], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout), finished.stderr

    return install


def test_an_extension_loads_and_its_calls_fail_by_name(installed):
    (multiplied, reduced, explanation, version), said = installed()
    assert (multiplied, reduced, version) == (1, 1, "12.1")
    assert WHOLE_VARIABLE in explanation
    assert said.splitlines() == [f"{name} failed: {explanation}." for name in ("cublasCreate_v2", "ncclAllReduce")]


def test_a_wheel_that_is_asked_for_by_name_is_real(installed):
    assert installed("NVIDIA_cublas-cu12")[0] == [0, 1, "real", "12.1"]


def test_the_variable_keeps_the_whole_stack(installed, monkeypatch):
    assert installed()[0] != REAL
    monkeypatch.setenv(WHOLE_VARIABLE, "1")
    assert installed() == (REAL, "")


def test_without_a_compiler_a_cached_environment_serves_and_a_new_one_is_whole(installed, monkeypatch):
    small = installed()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert installed() == small
    assert installed("nvidia-nccl-cu12") == (REAL, "")


def test_a_run_without_a_gpu_has_the_whole_stack(installed, memcases, tmp_path):
    (tmp_path / "script.py").write_text(f"{CALLS}\nimport memcases; memcases.record('found', found)")
    finished = memcases("run", "script.py", "--json", "--gpu", "none", "--with", "extension")
    (run,) = json.loads(finished.stdout)["runs"]
    assert (run["records"]["found"], "small-install" in run["assumptions"]) == (REAL[:3], False)


def test_a_pin_for_another_platform_is_not_made_empty():
    lock = "nvidia-cuda-runtime==13.2\nnvidia-cufft==12.2\nnvidia-nccl-cu13==2.3 ; platform_machine == 'other'\n"
    assert left_out("3.12", lock, []) == {"nvidia-cufft": "12.2"}


@pytest.mark.parametrize(
    ("fixture", "versions"),
    [
        ("reported_python", "8500 (2, 14, 3)"),
        ("first_compiling_python", "90100 (2, 21, 5)"),
        ("current_python", "92801 (2, 32, 3)"),
    ],
)
def test_torch_loads_and_finds_the_versions_that_it_finds_in_the_whole_stack(fixture, versions, request):
    python = request.getfixturevalue(fixture)
    source = """
import ctypes, torch
ctypes.CDLL(torch.__path__[0] + "/lib/libtorch_cuda_linalg.so")
print(torch.backends.cudnn.version(), torch.cuda.nccl.version())
"""
    finished = subprocess.run([python, "-W", "ignore", "-c", source], capture_output=True, text=True)
    assert (finished.stdout.strip(), finished.stderr) == (versions, "")
    wheels_libraries = python.parents[1].glob("lib/*/site-packages/nvidia/*/lib/*")
    assert sum(file.lstat().st_size for file in wheels_libraries) < 200e6
