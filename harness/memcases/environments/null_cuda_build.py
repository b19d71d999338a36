"""The compiler's arguments for the libraries of virtual_gpu/null_cuda, and the C that is generated for them.

null_cuda.so stands in for the CUDA runtime, the driver and cuBLAS, and nvml.so for NVML. Each public function that
isn't written out gets a generated one, so that a call is refused by name.
"""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from memcases.environments import elf

SOURCES = Path(__file__).parents[1] / "virtual_gpu" / "null_cuda"
C_FLAGS = ("-std=gnu11", "-shared", "-fPIC", "-w", "-Wl,-Bsymbolic", f"-I{SOURCES}")

# These libraries have the runtime linked in, so they can't run. Nothing of theirs works before one of these calls,
# which are refused unless one of our C files defines them.
_FIRST_CALLS = (
    *("cublasCreate_v2", "cublasLtCreate", "cudnnCreate"),
    *("cufftCreate", "cufftPlan1d", "cufftPlan2d", "cufftPlan3d", "cufftPlanMany", "curandCreateGenerator"),
    *("cusolverDnCreate", "cusolverSpCreate", "cusparseCreate", "cusparseLtInit", "cudssCreate", "cutensorCreate"),
    *("ncclCommInitAll", "ncclCommInitRank", "ncclCommInitRankConfig"),
    *("nvjpegCreate", "nvjpegCreateEx", "nvjpegCreateSimple"),
)
# The wheels leave out this header of nvcc's. Host code needs only these macros from it.
_HOST_DEFINES = """#define __device_builtin__
#define __cudart_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define CUDARTAPI_CDECL
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def runtime_headers(torch: Path) -> Path | None:
    """Return the folder of the CUDA runtime's headers, if this torch is a CUDA build with that wheel beside it."""
    major = re.search(r"""(?m)^cuda\b[^=\n]*=\s*['"](\d+)""", _text(torch / "version.py"))
    found = (header.parent for header in sorted(torch.parent.glob("nvidia/*/include/cuda_runtime_api.h")))
    return next((folder for folder in found if major and _version(folder) // 1000 == int(major[1])), None)


def header_flags(headers: Path, folder: Path) -> list[str]:
    """Return the flags with which the runtime's headers compile without nvcc. This writes to `folder`."""
    (folder / "crt").mkdir(exist_ok=True)
    (folder / "crt" / "host_defines.h").write_text(_HOST_DEFINES, encoding="ascii")
    # The real one needs more of nvcc's headers, for templates that torch's own don't use.
    (folder / "cuda_runtime.h").write_text("#include <cuda_runtime_api.h>\n", encoding="ascii")
    return [f"-DRUNTIME_VERSION={_version(headers)}", "-isystem", str(folder), "-isystem", str(headers)]


def compiler_arguments(torch: Path, headers: Path | None, folder: Path) -> dict[str, list[str]]:
    """Write the generated sources to `folder`, and return the arguments for each library, by its file's name.

    Without headers there is no runtime, but only the part of the driver that refuses the real one.
    """
    imported = {name for library in torch.glob("lib/*.so") for name, *_ in elf.imports_of(library).symbols}
    # These take a handle, and the real ones would follow ours.
    with_handles = {name for name in imported if re.match("cublas[SDCZ][a-z]|cublasDot", name)}
    refused = {*_FIRST_CALLS, *with_handles}
    runtime = _as_c(SOURCES / "engine.c", folder / "refused.c", folder / "cupti.c")
    if headers:
        declarations = _text(headers / "cuda_runtime_api.h") + _text(headers / "cuda.h")
        refused.update(re.findall(r"CUDA(?:RT)?API\s+(cu\w+)\s*\(", declarations))
        refused.update(re.findall(r"\bcu(?:da)?[A-Z]\w*_v\d\b", declarations))
        runtime += [
            *header_flags(headers, folder),
            *_as_c(SOURCES / "runtime.c", SOURCES / "driver.c", SOURCES / "blas.c"),
        ]
    refusal = '__attribute__((weak)) int {0}(void) {{ return card_refuse("{0}", __builtin_return_address(0)); }}'
    _generate(folder / "refused.c", "cards.h", refusal, refused)

    # torch's profiler does without CUPTI if that gives CUPTI_ERROR_NOT_INITIALIZED. The real one crashes on our driver.
    failure = "__attribute__((weak)) int {0}(void) {{ return 15; }}"
    _generate(folder / "cupti.c", "cards.h", failure, {name for name in imported if name.startswith("cupti")})

    bindings = importlib.util.find_spec("pynvml")
    names = re.findall(r'(?:def |_nvmlGetFunctionPointer\(")(nvml\w+)', _text(Path(str(bindings and bindings.origin))))
    # Older bindings call each function's earlier versions.
    versions = {re.sub(r"_v\d$", "", name) + suffix for name in names for suffix in ("", "_v2", "_v3")}
    question = 'long {0}(long a, long b, long c, long d) {{ return ask("{0}", a, b, c, d); }}'
    _generate(folder / "nvml.c", "ask.h", question, {*names, *versions})

    flags = [*C_FLAGS, "-static-libgcc", "-Wl,--as-needed"]
    return {
        "null_cuda.so": [*flags, *runtime, "-Wl,-soname,libcuda.so.1", "-ldl", "-pthread"],
        "nvml.so": [*flags, *_as_c(folder / "nvml.c"), "-Wl,-soname,libnvidia-ml.so.1"],
    }


def _as_c(*files: Path) -> list[str]:
    """Return the arguments with which a C++ compiler takes these files for C."""
    return [word for file in files for word in ("-xc", str(file))]


def _generate(file: Path, header: str, template: str, names: set[str]) -> None:
    file.write_text("\n".join([f'#include "{header}"', *map(template.format, sorted(names)), ""]), encoding="ascii")


def _version(headers: Path) -> int:
    found = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", _text(headers / "cuda_runtime_api.h"))
    return int(found[1]) if found else 0


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
