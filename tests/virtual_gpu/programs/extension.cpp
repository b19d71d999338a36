// A CUDA extension as nvcc would leave it, but for the kernels themselves, so that g++ can build it.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

extern "C" void __cudaRegisterFunction(void*, const void*, const char*, const char*);
extern "C" int cudnnCreate(void**);
extern "C" int cublasHgemm(void*, int, int, int, int, int, void*, void*, int, void*, int, void*, void*, int);

struct Parameters {
  long rows;
  void *first, *second;
};

// Each stands for a kernel: fill(long*, int), mix(Parameters), and one that is `extern "C"`.
static char fill, mix, plain;
static const bool registered = (__cudaRegisterFunction(nullptr, &fill, "", "_Z4fillPli"),
                                __cudaRegisterFunction(nullptr, &mix, "", "_Z3mix10Parameters"),
                                __cudaRegisterFunction(nullptr, &plain, "", "plain"), true);

template <class... Arguments>
static cudaError_t launch(const char& kernel, Arguments... arguments) {
  void* each[] = {&arguments...};
  return cudaLaunchKernel(&kernel, 1, 32, each, 0, c10::cuda::getCurrentCUDAStream());
}

// A result as large as the input, a scratch tensor of twice that, and three times that from torch's own allocator.
static at::Tensor spread(const at::Tensor& rows) {
  const c10::cuda::CUDAGuard guard(rows.device());
  const at::Tensor result = at::zeros(rows.sizes(), rows.options());
  const at::Tensor scratch = at::empty({2 * rows.numel()}, rows.options());
  void* raw = c10::cuda::CUDACachingAllocator::raw_alloc(3 * rows.nbytes());
  C10_CUDA_CHECK(launch(mix, Parameters{rows.numel(), scratch.data_ptr(), result.data_ptr()}));
  c10::cuda::CUDACachingAllocator::raw_delete(raw);
  return result;
}

static at::Tensor sized_by(const at::Tensor& count) { return at::empty({count.item<int64_t>()}, count.options()); }

static at::Tensor convolve(const at::Tensor& rows) {
  void* handle;
  TORCH_CHECK(!cudnnCreate(&handle), "no cuDNN");
  return rows.clone();
}

// Its backward pass runs on autograd's thread, with no Python beneath it.
static at::Tensor convolve_later(const at::Tensor& rows) {
  const at::Tensor result = rows.clone();
  result.register_hook(convolve);
  return result;
}

TORCH_LIBRARY(ours, library) {
  library.def("convolve_later", convolve_later);
  library.def("spread(Tensor rows) -> Tensor");
  library.def("sized_by(Tensor count) -> Tensor");
  library.def("convolve(Tensor rows) -> Tensor");
}

TORCH_LIBRARY_IMPL(ours, CUDA, library) {
  library.impl("spread", spread);
  library.impl("sized_by", sized_by);
  library.impl("convolve", convolve);
}

static long* kept;

extern "C" {
void fill_at(long* address) { launch(fill, address, 1); }
void launch_plain() { launch(plain, 0); }
void multiply_into(void* c) { cublasHgemm(nullptr, 0, 0, 1, 1, 1, nullptr, nullptr, 1, nullptr, 1, nullptr, c, 1); }
void keep(long* address) { kept = address; }
void fill_kept() { launch(fill, kept, 1); }
long current_stream() { return long(c10::cuda::getCurrentCUDAStream().stream()); }
}
