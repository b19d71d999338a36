"""Ops without a rule, and an extension without an adapter, on two virtual GPUs. The argument is the built extension."""

import ctypes
import sys
from pathlib import Path

import torch
from checks import allocated, check, first_run_only, noted, peak, refusal

first_run_only()
torch.ops.load_library(sys.argv[1])
extension, runtime = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
MiB, SIZE = 1 << 20, ctypes.c_size_t


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def sevens(count=4):
    return torch.full((count,), 7, device="cuda")


def known(*tensors):
    return ["no data" not in str(tensor) for tensor in tensors]


@check
def counted():
    rows = torch.randn(1000_001, device="cuda:1")
    result = torch.ops.ours.spread(rows)
    return [allocated(1), peak(1), peak(0), str(result.device), torch.cuda.current_device()]


@check
def too_large():
    return [refusal(lambda: torch.ops.ours.spread(torch.empty(1 << 30, device="cuda"))), allocated()]


@check
def written():
    found, other = {}, sevens()
    found["result"] = known(torch.ops.ours.spread(sevens()), other)
    extension.fill_at(address((whole := sevens())[2:]))
    found["by a pointer into it"] = known(whole, other)
    extension.keep(address(kept := sevens()))
    extension.fill_kept()
    found["by a kept pointer"] = known(kept, other)
    listed = sevens()
    extension.fill_at(address(table := torch.tensor([listed.data_ptr()], device="cuda")))
    found["through a table"] = known(listed, other)
    listed.fill_(7)
    extension.fill_at(address(table))
    found["through that table again"] = known(listed, other)
    runtime.cudaMemsetAsync(address(cleared := sevens()), 0, SIZE(8), None)
    found["by memset"] = known(cleared, other)
    runtime.cudaMemcpy(address(copied := sevens()), address(other), SIZE(8), 3)
    found["by memcpy"] = known(copied, other)
    extension.multiply_into(address(product := sevens()))
    found["by cuBLAS"] = known(product, sevens())
    del whole, kept, listed, table, cleared, copied, product
    later = [sevens() for _ in range(8)]
    extension.fill_at(None)
    found["in their place"] = known(*later)
    extension.launch_plain()
    found["with unknown arguments"] = known(other)
    return found


def copied_to_host(tensor):
    runtime.cudaMemcpy(ctypes.byref(number := ctypes.c_long(-1)), address(tensor), SIZE(8), 2)
    return number.value


def unknown_count():
    extension.fill_at(address(count := sevens(1)))
    return count


@check
def padded():
    layer = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1, mask_check=False).cuda().eval()
    rows, peaks = torch.randn(8, 512, 64, device="cuda"), {}
    positions = torch.arange(512, device="cuda").expand(8, -1)
    for name, padding in {"full": positions < 0, "half": positions >= 256, "unknown": rows[..., 0] > 0}.items():
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            encoder(rows, src_key_padding_mask=padding)
        peaks[name] = peak()
    return peaks


@noted
def reads_of_known_data():
    return [len(torch.ops.ours.sized_by(sevens(1))), copied_to_host(torch.arange(5, device="cuda")[3:])]


@noted
def read_by_python():
    return float(unknown_count().float())


@noted
def read_by_item():
    return len(torch.ops.ours.sized_by(unknown_count()))


@noted
def read_by_memcpy():
    return copied_to_host(unknown_count())


@check
def from_cuda_malloc():
    memory, before = ctypes.c_void_p(), torch.cuda.mem_get_info(1)[0]
    with torch.cuda.device(1):
        runtime.cudaMalloc(ctypes.byref(memory), SIZE(99 * MiB))
    taken = before - torch.cuda.mem_get_info(1)[0]
    runtime.cudaFree(memory)
    refused = refusal(lambda: runtime.cudaMalloc(ctypes.byref(memory), SIZE(1 << 40)))
    return [taken, before - torch.cuda.mem_get_info(1)[0], refused]


@check
def streams():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        inside = extension.current_stream()
    return [inside, stream.cuda_stream, extension.current_stream()]


@check
def refusals():
    (real_runtime,) = map(str, Path(torch.__path__[0]).parent.glob("nvidia/*/lib/libcudart.so.*"))
    return {
        "function": refusal(lambda: runtime.cudaIpcOpenMemHandle(None)),
        "library": refusal(lambda: torch.ops.ours.convolve(sevens())),
        "in backward": refusal(
            lambda: torch.ops.ours.convolve_later(sevens().float().requires_grad_()).sum().backward()
        ),
        "own runtime": refusal(lambda: ctypes.CDLL(real_runtime).cudaFree(None)),
    }


@check
def nvml():
    library, card, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    codes = [library.nvmlInit_v2(), library.nvmlDeviceGetHandleByIndex_v2(1, ctypes.byref(card))]
    codes.append(library.nvmlDeviceGetMemoryInfo(card, memory))
    return [codes, [memory[1], memory[0]], list(torch.cuda.mem_get_info(1))]


@check
def profiled():
    with torch.profiler.profile() as profile:
        sevens()
    return len(profile.events()) > 0
