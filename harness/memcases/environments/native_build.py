"""Compile the virtual GPU's C++ backend (virtual_gpu/native) and the libraries beside it, once for each build of torch.

`backend_for` compiles it against that torch's headers and libraries, and caches it under a digest of the build and the
sources.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

from memcases import processes
from memcases.allocator.torch_versions import NEWEST, OLDEST, TorchVersion
from memcases.environments import null_cuda_build
from memcases.environments.cache import READY, cache_root, cached_folder, digest
from memcases.errors import CannotJudge
from memcases.progress import say
from memcases.protocol.job import BuiltBackend

# This library is built beside each backend. It keeps the profiler's hook on PYTHONPATH (see native/keeper.cpp).
KEEPER = "keeper.so"

_SOURCES = Path(__file__).parents[1] / "virtual_gpu" / "native"
_FLAGS = ("-O2", "-fvisibility-inlines-hidden", "-shared", "-fPIC", "-w", "-Wl,--no-undefined")


def supported_version(version: str) -> TorchVersion:
    """Return torch's major and minor version. Raise `CannotJudge` if the virtual GPU doesn't support it."""
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    if not OLDEST <= (major, minor) <= NEWEST:
        raise CannotJudge(
            f"the virtual GPU supports torch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this environment "
            f"has torch {version}. Choose a version in that range, or use --gpu real or --gpu none."
        )
    return major, minor


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(command[0]):
        raise CannotJudge(
            f"the virtual GPU needs a C++ compiler, and {command[0]} isn't on PATH. "
            "Install g++ (`apt install g++` or `dnf install gcc-c++`), or set CXX to another compiler."
        )
    return command


def require_compiler_for(version: str) -> None:
    """Fail before gigabytes of torch are downloaded, if the backend for it could not be built afterwards."""
    supported_version(version)
    if not any(cache_root().glob(f"backends/torch{version}[-+]*/{READY}")):
        find_compiler()


def backend_for(torch: Path) -> BuiltBackend:
    """Return the backend for the torch package in the folder `torch`, compiling it unless it is cached."""
    version_file = (torch / "version.py").read_text(encoding="utf-8")
    match = re.search(r"""__version__\b[^=\n]*=\s*['"](\d+\.\d+[^'"]*)""", version_file)
    if not match:
        raise CannotJudge(f"{torch} doesn't say which version of torch it is. Reinstall torch there.")
    version = match[1]
    major_minor = supported_version(version)

    headers = null_cuda_build.runtime_headers(torch)

    def build(folder: Path) -> None:
        compiler = find_compiler()
        say(f"Building the virtual GPU for torch {version} (only this once)")
        finished = _compile(compiler, torch, headers, folder)
        if finished.status and headers:
            say(f"CUDA extensions won't run on it, since that part didn't compile: {_first_error(finished.output)}")
            finished = _compile(compiler, torch, None, folder)
        if "No space left on device" in finished.output:
            raise CannotJudge("the disk is full. Free some space, or point MEMCASES_CACHE and TMPDIR at a larger one.")
        if finished.status:
            raise CannotJudge(
                f"{compiler[0]} can't build the virtual GPU for torch {version}: {_first_error(finished.output)}. "
                "Set CXX to a compiler that this torch supports."
            )

    # The library links to torch's libraries only by soname, so it serves every environment that has this build.
    size = (torch / "lib" / "libtorch_cpu.so").stat().st_size
    files = [*_SOURCES.iterdir(), *null_cuda_build.SOURCES.iterdir()]
    sources = [file.read_bytes() for file in sorted(files) if file.suffix in (".c", ".cpp", ".h")]
    sources.append(Path(null_cuda_build.__file__).read_bytes())
    name = f"torch{version}-{digest(version_file, size, platform.machine(), sources, _FLAGS, bool(headers))}"
    built = cached_folder("backends", name, build, lambda folder: (folder / "backend.so").exists())
    return BuiltBackend(str(torch), str(built / "backend.so"), list(major_minor))


def tell_backend(torch: str) -> None:
    """Print the backend for `torch` as JSON, for a profiled process whose torch isn't the one the run began with."""
    try:
        print(json.dumps(asdict(backend_for(Path(torch)))))
    except CannotJudge as error:
        print(json.dumps({"refusal": str(error)}))


def _compile(compiler: list[str], torch: Path, headers: Path | None, folder: Path) -> processes.Finished:
    """Compile each library into `folder`, up to the first that fails."""
    for_host_code = ["-DMEMCASES_HOST_CODE", *null_cuda_build.header_flags(headers, folder), "-ldl"] if headers else []
    commands = {
        KEEPER: [*_FLAGS, str(_SOURCES / "keeper.cpp"), "-nodefaultlibs", "-lc"],
        **null_cuda_build.compiler_arguments(torch, headers, folder),
        "backend.so": [*_compiler_arguments(torch), *for_host_code],
    }
    for name, arguments in commands.items():
        if (finished := processes.run([*compiler, *arguments, "-o", str(folder / name)])).status:
            break
    return finished


def _first_error(output: str) -> str:
    return next((line for line in output.splitlines() if "error" in line), output[-300:]).strip()[:400]


def _compiler_arguments(torch: Path) -> list[str]:
    new_abi = bool(re.search(rb"_ZN3c105Error\w*__cxx11", (torch / "lib" / "libc10.so").read_bytes()))
    extensions = torch / "utils" / "cpp_extension.py"
    standard = "c++20" if "-std=c++20" in extensions.read_text(encoding="utf-8") else "c++17"
    return [
        *(*_FLAGS, f"-std={standard}", f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}"),
        *(f"-I{torch / 'include'}", f"-I{torch / 'include/torch/csrc/api/include'}", str(_SOURCES / "backend.cpp")),
        *(f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
