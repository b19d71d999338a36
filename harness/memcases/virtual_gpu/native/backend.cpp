// The part of the virtual GPU that torch lets only C++ supply: the current device and stream, the CUDA hooks, and the
// kernels that make tensors and views. It never touches CUDA. With the headers beside it, it is one compilation unit.
//
// torch changes the signatures of these interfaces between versions. Methods without `override` are declared in
// every form that they have had; the forms that a version lacks are merely unused.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

#include "fast_path.h"
#include "interpreter.h"
#include "memory.h"
#include "order.h"
#include "passes.h"
#include "pinned.h"
#include "shortcut.h"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroup.hpp>)
#include "collectives.h"
#endif

#ifdef MEMCASES_HOST_CODE
#include "real_allocator.h"
#endif

#if __has_include(<ATen/native/transformers/attention.h>)
#include <ATen/native/transformers/attention.h>
#else
// Early wheels export this stub but leave its header out.
namespace at::native {
using fused_sdp_choice_fn = at::_ops::_fused_sdp_choice::schema*;
DECLARE_DISPATCH(fused_sdp_choice_fn, _fused_sdp_choice_stub);
}  // namespace at::native
#endif

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using memory::acquire;
using memory::allocator;
using memory::current_device;
using memory::kCudaKeys;
using order::current_streams;
using order::kMostDevices;
using order::kStreamsPerPool;
#if __has_include(<c10/util/Optional.h>)
template <class T>
using Optional = c10::optional<T>;
#else
template <class T>
using Optional = std::optional<T>;
#endif

int device_count = 0;
std::atomic<int> streams_made{0};
PyObject* note_stream_use = nullptr;
PyObject* note_move = nullptr;

DeviceIndex resolve(Device device) { return device.has_index() ? device.index() : current_device; }

Stream stream_on(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, {c10::kCUDA, resolve(device)}, id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = resolve(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override {
    return stream_on(device, current_streams[resolve(device) % kMostDevices]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const { return stream_on(device, 1 + streams_made++ % kStreamsPerPool); }
  void* getStreamNativeHandle(const Stream stream) const { return reinterpret_cast<void*>(stream.id()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const noexcept override {
    const Stream before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    if (!data.get()) return;
    const interpreter::Gil gil;
    interpreter::call(note_stream_use, {reinterpret_cast<uint64_t>(data.get()), uint64_t(stream.id())});
  }

  // Nothing is ever waited for in fact. A program that is told that work has finished counts as having waited for it.
  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new order::Event;
    order::record(*static_cast<order::Event*>(*event), stream.id());
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<order::Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) order::block(*static_cast<order::Event*>(event), stream.id());
  }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const Stream& stream) const override { return synchronizeStream(stream), true; }
  void synchronizeStream(const Stream& stream) const override { order::wait_for_stream(stream.id()); }
  void synchronizeEvent(void* event) const {
    if (event) order::wait_for(*static_cast<order::Event*>(event));
  }
  void synchronizeDevice(const DeviceIndex) const { order::wait_for_device(); }
  double elapsedTime(void*, void*, const DeviceIndex) const { return 0; }
};

const at::Generator& default_generator() {
  static const auto& generator = *new at::Generator(at::detail::createCPUGenerator());
  return generator;
}

// Those of a CUDA build, for what its host code asks.
const at::CUDAHooksInterface* torchs_hooks = nullptr;

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const {}
  void initCUDA() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(int64_t) const { return true; }
  bool hasPrimaryContext(DeviceIndex) const { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const { return device_count; }
  DeviceIndex getCurrentDevice() const { return memory::current_device; }
  decltype(std::declval<at::CUDAHooksInterface>().current_device()) current_device() const override {
    return memory::current_device;
  }
  void deviceSynchronize(int64_t) const {}
  void deviceSynchronize(DeviceIndex) const {}
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned::allocator; }
  bool isPinnedPtr(void* address) const { return pinned::is_listed(address); }
  bool isPinnedPtr(const void* address) const { return pinned::is_listed(address); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }
#ifdef MEMCASES_HOST_CODE
  const at::cuda::NVRTC& nvrtc() const override { return torchs_hooks->nvrtc(); }
  long versionCuDNN() const { return torchs_hooks->versionCuDNN(); }
  long versionRuntimeCuDNN() const { return versionCuDNN(); }
#endif
  // For at::from_blob.
  Device getDeviceFromPtr(void* address) const override {
    const int gpu = reinterpret_cast<uint64_t>(address) >> gpus::kGpuShift;
    return {c10::kCUDA, gpu ? DeviceIndex(gpu - 1) : memory::current_device};
  }
  const at::Generator& getDefaultCUDAGenerator(DeviceIndex) const { return default_generator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const { return default_generator(); }
  at::Generator getNewGenerator(DeviceIndex) const { return at::detail::createCPUGenerator(); }
  std::string showConfig() const override { return "  - CUDA is virtual (memcases)\n"; }
};

struct OnDevice {
  const Device before;
  explicit OnDevice(Optional<Device> device) : before(Guard().exchangeDevice(device.value_or(Device(c10::kCUDA)))) {}
  ~OnDevice() { current_device = before.index(); }
};

Tensor empty(c10::IntArrayRef size, Optional<c10::ScalarType> dtype, Optional<c10::Layout>, Optional<Device> device,
             Optional<bool>, Optional<c10::MemoryFormat> format) {
  const OnDevice on(device);
  return at::detail::empty_generic(size, &allocator, kCudaKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Optional<c10::ScalarType> dtype,
                     Optional<c10::Layout>, Optional<Device> device, Optional<bool>) {
  const OnDevice on(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kCudaKeys, c10::dtype_or_default(dtype));
}

// As in ATen/native/cuda/Resize.cpp, the new block is taken before the old one is given back.
void resize_storage(c10::Storage storage, int64_t size) {
  const OnDevice on(storage.device());
  c10::DataPtr block = acquire(size);
  if (block && storage.data_ptr()) {
    const interpreter::Gil gil;
    interpreter::call(note_move, {uint64_t(storage.data_ptr().get()), uint64_t(block.get())});
  }
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

void grow_to_fit(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef size, Optional<c10::MemoryFormat> format) {
  auto* layout = tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != size) layout->set_sizes_contiguous(size);
  if (format) layout->empty_tensor_restride(*format);
  grow_to_fit(tensor);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device().is_cuda(), "Attempted to set the storage of a tensor on device \"", tensor.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  auto* layout = tensor.unsafeGetTensorImpl();
  layout->set_storage_keep_dtype(std::move(storage));
  layout->set_storage_offset(offset);
  if (stride.size() == size.size()) {
    layout->set_sizes_and_strides(size, stride);
  } else {
    layout->set_sizes_contiguous(size);
  }
  grow_to_fit(tensor);
  return tensor;
}

Tensor& set_empty(Tensor& tensor) {
  return set_storage(tensor, empty({0}, tensor.scalar_type(), {}, tensor.device(), {}, {}).storage(), 0, {0}, {});
}

void record_stream(Tensor& tensor, Stream stream) { Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream); }

// Attention picks its kernel through a stub that bypasses the dispatcher. Send it back there, where Python answers.
// It goes straight to our kernel: under torch.compile the tensors are fake, and their mode must not see this call.
// For nested tensors, torch's own host code chooses.
template <class... Arguments>
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, Arguments... others) {
  const bool is_nested = query.is_nested() || key.is_nested() || value.is_nested();
  const auto keys = is_nested ? c10::DispatchKeySet(c10::DispatchKey::NestedTensorCUDA) : kCudaKeys;
  return at::_ops::_fused_sdp_choice::redispatch(keys, query, key, value, others...);
}

}  // namespace

extern "C" {

// Called before torch._C is imported, because torch keeps the first hooks that it finds.
void memcases_claim_hooks(int devices) {
  device_count = devices;
  torchs_hooks = at::CUDAHooksRegistry()->Create("CUDAHooks", at::CUDAHooksArgs{}).release();
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs arguments) { return std::make_unique<Hooks>(arguments); },
      c10::REGISTRY_PREFERRED);
}

// Called once torch is imported, so that these replace whatever a CUDA build has registered.
void memcases_claim_device(PyObject* request, PyObject* stream_use, PyObject* move) {
  memory::request_address = python::share(request).release();
  note_stream_use = python::share(stream_use).release();
  note_move = python::share(move).release();
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator, 255);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  auto& kernels = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  // Extensions on torch's stable ABI box sizes in a list that only a signature with SymInt unboxes.
  kernels.impl("empty.memory_format",
               +[](c10::SymIntArrayRef size, Optional<c10::ScalarType> dtype, Optional<c10::Layout> layout,
                   Optional<Device> device, Optional<bool> pinned, Optional<c10::MemoryFormat> format) {
                 return empty(C10_AS_INTARRAYREF_SLOW(size), dtype, layout, device, pinned, format);
               });
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("resize_", resize);
  kernels.impl("set_", set_empty);
  kernels.impl("set_.source_Storage", at::native::set_);
  kernels.impl("set_.source_Storage_storage_offset", set_storage);
  kernels.impl("set_.source_Tensor", at::native::set_tensor_);
  kernels.impl("as_strided", at::native::as_strided_tensorimpl);
  kernels.impl("view", +[](const Tensor& tensor, c10::SymIntArrayRef size) {
    return at::native::view(tensor, C10_AS_INTARRAYREF_SLOW(size));
  });
  kernels.impl("_reshape_alias", at::native::_reshape_alias);
  kernels.impl("unfold", at::native::unfold);
  kernels.impl("view_as_real", at::native::view_as_real);
  kernels.impl("view_as_complex", at::native::view_as_complex);
  kernels.impl("record_stream", record_stream);
  kernels.impl("is_set_to", at::native::is_set_to);

  auto& ours = *new torch::Library(torch::Library::FRAGMENT, "memcases", {}, __FILE__, __LINE__);
  ours.def("resize_storage", resize_storage);
}

int memcases_get_device() { return current_device; }
void memcases_set_device(int device) { current_device = device; }
PyObject* memcases_get_stream() {
  return python::as_builtin("get_stream", python::kOneArgument, +[](PyObject*, PyObject* number) {
    const long device = PyLong_AsLong(number);
    return PyErr_Occurred() ? nullptr : PyLong_FromLongLong(current_streams[device]);
  });
}
int64_t memcases_stream_of(int device) { return current_streams[device]; }
void memcases_set_stream(int device, int64_t stream) { current_streams[device] = stream; }
int64_t memcases_new_stream() { return Guard().getNewStream(Device(c10::kCUDA), 0).id(); }
}
