// Makes torch's own CUDA allocator, which host code can call directly, forward to ours.
//
// Its class has dozens of pure virtual methods, which differ in every version. So it isn't subclassed: the instance gets
// a copy of its table of methods, with ours in place of those that take or free memory.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>

#include <cstring>

#include "memory.h"
#include "order.h"

namespace real_allocator {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

// By the Itanium C++ ABI, the class's type comes before its methods.
constexpr size_t kBeforeMethods = 2, kMostMethods = 128;
inline void* table[kBeforeMethods + kMostMethods];
inline PyObject* empty_cache = nullptr;

// By the same ABI, a pointer to a virtual method holds its offset in the table, plus 1.
template <class Method, class Function>
void replace(Method method, Function* function) {
  size_t offset;
  std::memcpy(&offset, &method, sizeof offset);
  table[kBeforeMethods + offset / sizeof(void*)] = reinterpret_cast<void*>(function);
}

inline void release(void* address) {
  if (address) memory::release(address);
}

inline void* take_on_stream(void*, size_t size, cudaStream_t stream) {
  struct Restore {
    c10::StreamId& current = order::current_streams[memory::current_device];
    const c10::StreamId before = current;
    ~Restore() { current = before; }
  } restore;
  restore.current = reinterpret_cast<c10::StreamId>(stream);
  return memory::acquire(size).release_context();
}

inline void record_stream(void*, const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(data, stream.unwrap());
}

}  // namespace real_allocator

extern "C" void memcases_claim_real_allocator(PyObject* python_empty_cache) {
  using namespace real_allocator;
  empty_cache = python::share(python_empty_cache).release();
  void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void**& methods = **static_cast<void****>(dlsym(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE"));
  std::memcpy(table, methods - kBeforeMethods, sizeof table);
  replace(&c10::Allocator::allocate, +[](void*, size_t size) { return memory::acquire(size); });
  replace(&c10::Allocator::raw_deleter, +[](void*) { return &release; });
  replace(&CUDAAllocator::raw_alloc, +[](void*, size_t size) { return memory::acquire(size).release_context(); });
  replace(&CUDAAllocator::raw_alloc_with_stream, take_on_stream);
  replace(&CUDAAllocator::raw_delete, +[](void*, void* address) { release(address); });
  replace<void (CUDAAllocator::*)(const c10::DataPtr&, c10::cuda::CUDAStream)>(&CUDAAllocator::recordStream, record_stream);
  replace(&CUDAAllocator::emptyCache, +[](void*) {
    const interpreter::Gil gil;
    interpreter::call(empty_cache, {});
  });
  methods = table + kBeforeMethods;
}
