"""Run a CUDA build of torch with no GPU, so that its real allocator and the host side of its kernels can be watched.

    python tests/nulldriver/launch.py PYTHON [ARGUMENT]...

The runtime, driver and cuBLAS of virtual_gpu/null_cuda are preloaded, without the virtual GPU. The C files here take
its place, and stand in for NVML and stream capture too. gcc is all that is needed. The GPUs are set by
NULL_CUDA_CARDS, NULL_CUDA_CAPABILITY (such as 86), NULL_CUDA_MULTIPROCESSORS, NULL_CUDA_TOTAL and NULL_CUDA_CONTEXT
(bytes). With NULL_CUDA_LOG set, each matrix product is named on standard error. The exit status is
the program's, or 125 if PYTHON has no CUDA build of torch.

Known limits: no kernel runs, so every value read from a GPU is zero. There is no cuDNN, cuSOLVER or cuFFT,
and of NCCL only what nn.DataParallel needs.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from memcases.environments.null_cuda_build import C_FLAGS, SOURCES, header_flags, runtime_headers

HERE = Path(__file__).resolve().parent


class NoCuda(Exception):
    """The interpreter has no CUDA build of torch."""


def build(python: Path, folder: Path) -> dict[str, str]:
    """Compile the null driver for that interpreter into `folder`, and return the variables that put it in place."""
    headers = _headers(python)
    library = folder / "libcuda.so.1"
    sources = [SOURCES / "runtime.c", SOURCES / "driver.c", SOURCES / "blas.c", *sorted(HERE.glob("*.c"))]
    subprocess.run(["gcc", *C_FLAGS, *header_flags(headers, folder), *sources, "-o", library, "-ldl"], check=True)
    # Triton links its launchers against the second.
    for name in ("libnvidia-ml.so.1", "libcuda.so"):
        (folder / name).symlink_to(library.name)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search_path, "TRITON_LIBCUDA_PATH": str(folder)}


def _headers(python: Path) -> Path:
    question = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(subprocess.check_output([python, "-c", question], text=True).strip())
    if not (found := runtime_headers(packages / "torch")):
        raise NoCuda(f"{python} has no CUDA build of torch with NVIDIA's runtime wheel beside it")
    return found


def main(command: list[str]) -> int:
    if not command:
        print(__doc__, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        try:
            variables = build(Path(command[0]), Path(folder))
        except (NoCuda, FileNotFoundError) as error:
            print(error, file=sys.stderr)
            return 125 if isinstance(error, NoCuda) else 2
        return subprocess.run(command, env={**os.environ, **variables}, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
