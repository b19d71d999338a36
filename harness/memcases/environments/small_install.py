"""Leave NVIDIA's large libraries out of an environment for virtual GPUs, which never call them.

`left_out` chooses their wheels from a lock, and venvs.py installs the rest. `install_empty` then compiles an empty
library in place of each one that an installed library links to, with just the functions that are asked of it.

The small wheels stay: the CUDA runtime, NVRTC, CUPTI and NVTX. So does Triton, which torch imports as
soon as a program makes an optimizer.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from memcases import processes
from memcases.environments import elf
from memcases.environments.locks import pins_here
from memcases.environments.native_build import find_compiler
from memcases.environments.requirements import package_of
from memcases.errors import CannotJudge

WHOLE_VARIABLE = "MEMCASES_WHOLE_STACK"

# Each family's wheel is nvidia-FAMILY or nvidia-FAMILY-cuNN. It holds these libraries, and its functions' names start
# with the family's. A family comes before any whose name is the start of its own.
_FAMILIES = {
    "cublas": "cublas(Lt)?",
    "cudnn": r"cudnn(_\w+)?",
    "cufft": "cufftw?",
    "cufile": "cufile(_rdma)?",
    "curand": "curand",
    "cusolver": "cusolver(Mg)?",
    "cusparselt": "cusparseLt",
    "cusparse": "cusparse",
    "nccl": "nccl",
    "nvjitlink": "nvJitLink",
    "nvshmem": "nvshmem_host",
}
_WHEEL = re.compile(rf"nvidia-({'|'.join(_FAMILIES)})(-cu\d+)?")
_FUNCTION = re.compile(rf"(?:p|__)?({'|'.join(_FAMILIES)})", re.IGNORECASE)
_INSTALLER = "memcases\n"
# To all these libraries, 0 is success and 1 is an error.
_PRELUDE = f"""
extern "C" int dprintf(int, const char *, ...);
static const char why[] = "this environment is for virtual GPUs, so NVIDIA's libraries are empty in it. "
                          "Set {WHOLE_VARIABLE}=1 to install the real ones";
static long fail(const char *name, bool &said) {{
  if (!said) dprintf(2, "%s failed: %s.\\n", name, why);
  said = true;
  return 1;
}}
"""


def left_out(python: str, lock: str, requirements: Iterable[str]) -> dict[str, str]:
    """Return the version of each wheel of `lock` that virtual GPUs do without. What `requirements` name stays."""
    pinned, named = pins_here(lock, python), {_family(package_of(each)) for each in requirements}
    # The empty libraries go beside the runtime's, where whatever uses these wheels looks.
    if os.environ.get(WHOLE_VARIABLE) or not any(name.startswith("nvidia-cuda-runtime") for name in pinned):
        return {}
    return {name: version for name, version in pinned.items() if _family(name) not in {"", *named}}


def install_empty(wheels: Mapping[str, str], environment: Path) -> None:
    """Put empty libraries in place of these wheels. Each still gets its metadata, since programs read its version."""
    (packages,) = environment.glob("lib/python*/site-packages")
    for name, version in wheels.items():
        folder = packages / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Empty, for virtual GPUs\n"
        files = {"METADATA": about, "INSTALLER": _INSTALLER, "RECORD": f"{folder.name}/METADATA,,\n"}
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")

    versions = {_family(name): version for name, version in wheels.items()}
    home = min(packages.glob("nvidia/*/lib/libcudart.so*")).parent
    previous: list[Path] = []
    for (name, family), functions in sorted(_asked_for(environment, versions).items(), reverse=True):
        # Libraries count on cuBLAS to have loaded cuBLASLt, and cuSPARSE nvJitLink. So each loads the one before.
        _compile(home / name, functions, versions[family], previous)
        previous = [home / name]
        # Some programs load a library by its path in the wheel.
        link = packages / "nvidia" / family / "lib" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path("../..", home.parent.name, "lib", name))


def emptied(packages: Path) -> list[str]:
    """Return the families of the wheels that are empty in this site-packages folder."""
    installers = sorted(packages.glob("nvidia_*.dist-info/INSTALLER"))
    return [re.split("[-_]", file.parent.name)[1] for file in installers if file.read_bytes() == _INSTALLER.encode()]


def _family(package: str) -> str:
    match = _WHEEL.fullmatch(package)
    return match[1] if match else ""


def _asked_for(environment: Path, families: Iterable[str]) -> dict[tuple[str, str], dict[str, str]]:
    """Return the name and family of each missing library that is linked to, with its functions' symbol versions."""
    needed: set[str] = set()
    functions: dict[str, dict[str, str]] = defaultdict(dict)
    for imports in map(elf.imports_of, elf.libraries_in(environment)):
        needed.update(imports.libraries)
        for function, library, version in imports.symbols:
            # Only a symbol with a version says which library it is from.
            if library:
                functions[library][function] = version
            elif match := _FUNCTION.match(function):
                functions[match[1].lower()][function] = ""
    return {
        (name, family): {**functions[family], **functions[name]}
        for family in families
        for name in needed
        if re.fullmatch(rf"lib{_FAMILIES[family]}\.so[.\d]*", name)
    }


def _compile(library: Path, functions: Mapping[str, str], release: str, links: list[Path]) -> None:
    source = _PRELUDE + "".join(f'extern "C" {_definition(function, release)}\n' for function in functions)
    script = "".join(
        f"{version} {{ {' '.join(f'{name};' for name in functions if functions[name] == version)} }};\n"
        for version in sorted(set(functions.values()) - {""})
    )
    with tempfile.TemporaryDirectory(prefix="memcases-") as folder:
        Path(folder, "empty.cpp").write_text(source, encoding="utf-8")
        Path(folder, "versions").write_text(script or "{ global: *; };", encoding="utf-8")
        linking = ["-soname", library.name, "--version-script", f"{folder}/versions", "--no-as-needed"]
        linking += ["-rpath", f"$ORIGIN/../../{library.parents[1].name}/lib"]
        compiler = find_compiler()
        finished = processes.run(
            [
                *(*compiler, "-shared", "-fPIC", "-nodefaultlibs", f"{folder}/empty.cpp", "-o", str(library)),
                *(word for option in linking for word in ("-Xlinker", option)),
                *(*map(str, links), "-lc"),
            ]
        )
    if finished.status:
        raise CannotJudge(
            f"{compiler[0]} can't build an empty {library.name}: {finished.output.strip()[:400]}. "
            f"Set CXX to another compiler, or {WHOLE_VARIABLE}=1 to install NVIDIA's own libraries."
        )


def _definition(function: str, release: str) -> str:
    """Return the C++ of a function. It fails, unless it only gives an error's text or the library's version."""
    major, minor, patch = map(int, [*re.findall(r"\d+", release), "0", "0"][:3])
    # Source: CUDNN_VERSION, CUBLAS_VERSION, NCCL_VERSION and libraryPropertyType, in the wheels' headers.
    number = major * (1000 if function.startswith("cudnn") and major < 9 else 10_000) + minor * 100 + patch
    if function in ("cudnnGetVersion", "cublasLtGetVersion"):
        return f"long {function}() {{ return {number}; }}"
    if function == "ncclGetVersion":
        return f"int {function}(int *version) {{ *version = {number}; return 0; }}"
    if function.endswith("GetProperty"):
        parts = f"part == 0 ? {major} : part == 1 ? {minor} : {patch}"
        return f"int {function}(int part, int *value) {{ *value = {parts}; return 0; }}"
    if re.search("Get(Error|Status)(String|Name)$|GetLastError$", function):
        return f"const char *{function}() {{ return why; }}"
    return f'long {function}() {{ static bool said; return fail("{function}", said); }}'
