// A boxed kernel in front of each planned op, which repeats an earlier call without passing tensors to Python.
//
// Most calls repeat an earlier one on tensors of the same shapes. Turning the arguments into Python objects and the
// results back costs more than the allocating does, so a repeat does neither: Python gets the addresses of the call's
// tensors, and gives those of the new ones. All else is copied from the first call, which dispatch/kernels.py handled.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cstring>
#include <string>
#include <unordered_map>

#include "interpreter.h"
#include "memory.h"
#include "order.h"

namespace shortcut {

using at::Tensor;
using c10::IValue;
using Tensors = c10::SmallVector<Tensor, 6>;

constexpr size_t kMostLessons = 2048;

// All that a plan depends on. It must tell apart whatever `_signature` in kernels.py does, and list the same tensors.
struct Signature {
  std::string bytes;
  Tensors tensors;
  bool complete = true;

  Signature(c10::ArrayRef<IValue> arguments, bool ignore_floats) : ignore_floats_(ignore_floats) {
    bytes.reserve(256);
    put(c10::get_default_dtype_as_scalartype());
    for (const IValue& argument : arguments) add(argument);
  }

 private:
  const bool ignore_floats_;

  template <class... Values>
  void put(Values... values) {
    (bytes.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  }

  void add(const IValue& value) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isInt()) {
      put('i', value.toInt());
    } else if (value.isBool()) {
      put('b', value.toBool());
    } else if (value.isDouble()) {
      put('f', ignore_floats_ ? 0.0 : value.toDouble());
    } else if (value.isList()) {
      put('l', value.toListRef().size());
      for (const IValue& item : value.toListRef()) add(item);
    } else if (value.isString()) {
      put('s', value.toStringRef().size());
      bytes += value.toStringRef();
    } else if (value.isDevice()) {
      put('d', value.toDevice().type(), value.toDevice().index());
    } else {
      put('n');
      complete &= value.isNone() || value.isGenerator();
    }
  }

  void add_tensor(const Tensor& tensor) {
    if (!tensor.defined()) return put('n');
    // Python sees these as the plain numbers that they were made from.
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      put('w', tensor.scalar_type());
      if (!(ignore_floats_ && tensor.is_floating_point())) {
        bytes.append(static_cast<const char*>(tensor.data_ptr()), tensor.itemsize());
      }
      return;
    }
    complete &= tensor.has_storage() && !tensor.is_nested();
    if (!complete) return;
    put('t', tensor.scalar_type(), tensor.device().type(), tensor.device().index(), tensor.dim());
    for (const auto lengths : {tensor.sizes(), tensor.strides()}) {
      bytes.append(reinterpret_cast<const char*>(lengths.data()), lengths.size() * sizeof(int64_t));
    }
    tensors.push_back(tensor);
  }
};

// One of a call's results, without any tensor that it held.
struct Result {
  enum { kConstant, kInput, kNew, kList } kind = kConstant;
  IValue constant;
  size_t position = 0;
  at::DimVector size, stride;
  c10::ScalarType dtype;
  c10::DeviceIndex device;
  std::vector<Result> items;

  // False where the result can't be made again from the inputs and the addresses alone.
  bool learn(const IValue& value, const Tensors& inputs, size_t& made) {
    if (value.isTensorList()) {
      kind = kList;
      for (const IValue& item : value.toListRef()) {
        if (!items.emplace_back().learn(item, inputs, made)) return false;
      }
      return true;
    }
    if (!value.isTensor() || !value.toTensor().defined()) {
      constant = value;
      return !value.isList() && !value.isTuple();
    }
    const Tensor& tensor = value.toTensor();
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (!inputs[at].is_same(tensor)) continue;
      // The tensor was passed twice, so this call doesn't show which argument is returned.
      if (kind == kInput) return false;
      kind = kInput, position = at;
    }
    if (kind == kInput) return true;
    kind = kNew, position = made++, size = at::DimVector(tensor.sizes()), stride = at::DimVector(tensor.strides());
    dtype = tensor.scalar_type(), device = tensor.device().index();
    return tensor.is_cuda();
  }

  IValue make(const Tensors& inputs, PyObject* addresses) const {
    if (kind == kConstant) return constant;
    if (kind == kInput) return inputs[position];
    if (kind == kNew) {
      const uint64_t address = PyLong_AsUnsignedLongLong(PyList_GetItem(addresses, position));
      return memory::tensor_at(address, size, stride, dtype, device);
    }
    c10::List<Tensor> list;
    for (const Result& item : items) list.push_back(item.make(inputs, addresses).toTensor());
    return list;
  }
};

// What an op's first call with one signature showed: enough to repeat it.
struct Lesson {
  python::Object repeat;
  size_t inputs, outputs;
  bool ignore_floats;
  std::vector<Result> results;
};

// What the Python kernel that has just returned on this thread says may be repeated.
inline thread_local Lesson* offered = nullptr;

// Whether the next call on this thread is to run torch's own kernel.
inline thread_local bool falls_through = false;

// Most versions have no public way to an op's kernel, but an explicit instantiation may name a private member.
c10::KernelFunction (*cuda_kernel_of)(const c10::OperatorHandle&);
template <auto kDefinition>
struct Opening {
  static c10::KernelFunction find(const c10::OperatorHandle& handle) {
    const c10::impl::OperatorEntry& entry = (handle.*kDefinition)->op;
    if (!entry.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return {};
    return entry.lookup(memory::kCudaKeys);
  }
  static inline const bool is_open = (cuda_kernel_of = find, true);
};
template struct Opening<&c10::OperatorHandle::operatorDef_>;

// The GIL guards the members.
class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(c10::KernelFunction torchs_own) : torchs_own_(std::move(torchs_own)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (std::exchange(falls_through, false)) return torchs_own_.callBoxed(op, keys, stack);
    const size_t count = op.schema().arguments().size();
    const interpreter::Gil gil;
    const Signature call(torch::jit::last(*stack, count), ignore_floats_);
    const auto found = call.complete ? lessons_.find(call.bytes) : lessons_.end();
    const bool is_new = found == lessons_.end();
    if (!is_new && repeat(found->second, call.tensors, count, *stack)) return order::launch_here();

    const bool ignored_floats = ignore_floats_;
    delete std::exchange(offered, nullptr);
    op.redispatchBoxed(interpreter::kKeys, stack);
    order::launch_here();
    std::shared_ptr<Lesson> lesson(std::exchange(offered, nullptr));
    if (!lesson || !is_new || !call.complete || lesson->inputs != call.tensors.size()) return;
    ignore_floats_ = lesson->ignore_floats;
    if (ignored_floats == ignore_floats_) learn(lesson, call, torch::jit::last(*stack, op.schema().returns().size()));
  }

 private:
  using Lessons = std::unordered_map<std::string, std::shared_ptr<Lesson>>;
  const c10::KernelFunction torchs_own_;
  // Leaked, because the dispatcher destroys its kernels after Python has gone.
  Lessons& lessons_ = *new Lessons;
  bool ignore_floats_ = false;

  // `lesson` is a copy, because another thread may clear the lessons while Python runs.
  static bool repeat(std::shared_ptr<Lesson> lesson, const Tensors& inputs, size_t count, torch::jit::Stack& stack) {
    c10::SmallVector<uint64_t, 6> blocks;
    for (const Tensor& tensor : inputs) {
      const bool has_block = tensor.is_cuda() && tensor.numel();
      blocks.push_back(has_block ? reinterpret_cast<uint64_t>(tensor.storage().data_ptr().get()) : 0);
    }
    const auto addresses = interpreter::call(lesson->repeat.get(), blocks);
    if (addresses.get() == python::kNone) return false;
    torch::jit::drop(stack, count);
    for (const Result& result : lesson->results) stack.push_back(result.make(inputs, addresses.get()));
    return true;
  }

  void learn(const std::shared_ptr<Lesson>& lesson, const Signature& call, c10::ArrayRef<IValue> results) {
    size_t made = 0;
    for (const IValue& result : results) {
      if (!lesson->results.emplace_back().learn(result, call.tensors, made)) return;
    }
    if (made != lesson->outputs) return;
    if (lessons_.size() >= kMostLessons) lessons_.clear();
    lessons_[call.bytes] = lesson;
  }
};

}  // namespace shortcut

extern "C" {

// Send the op's CUDA calls through a shortcut to its Python kernel. Returns whether torch has a CUDA kernel for it.
bool memcases_add_shortcut(const char* op) {
  static auto& kernels = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  const size_t dot = std::strcspn(op, ".");
  const auto handle = c10::Dispatcher::singleton().findOp({"aten::" + std::string(op, dot), op + dot + bool(op[dot])});
  const c10::KernelFunction torchs_own = shortcut::cuda_kernel_of(*handle);
  kernels.impl(op, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<shortcut::Kernel>(torchs_own)));
  return torchs_own.isValid();
}

void memcases_fall_through(bool is_next) { shortcut::falls_through = is_next; }

// Called by a Python kernel as it returns. `inputs` and `outputs` count the call's tensors and its new ones.
void memcases_offer_repeat(PyObject* repeat, int inputs, int outputs, bool ignore_floats) {
  delete shortcut::offered;
  shortcut::offered = new shortcut::Lesson{python::share(repeat), size_t(inputs), size_t(outputs), ignore_floats};
}
}
