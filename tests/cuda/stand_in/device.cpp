// A `cuda` device for the CPU build of torch. Its memory is the host's, and its kernels are the CPU's.
//
// Tensors on it take torch's real CUDA branches and its autograd thread. As on a GPU, an operation refuses a mix of
// devices. Nothing that runs on it says anything about a GPU's arithmetic.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::IntArrayRef;
using c10::Stream;

const Device kGpu(c10::kCUDA, 0);
constexpr size_t kAlignment = 512;

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? std::aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, memory || !bytes, "the stand-in device is out of memory");
    return {memory, memory, &std::free, kGpu};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
} allocator;

// There is one device with one stream, and all its work is done when a call returns.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream stream() { return Stream(Stream::DEFAULT, kGpu); }
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return stream(); }
  Stream getDefaultStream(Device) const override { return stream(); }
  Stream getNewStream(Device, int) const override { return stream(); }
  Stream exchangeStream(Stream) const noexcept override { return stream(); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};

// The same memory as a tensor of the other device.
Tensor seen_on(Device device, const Tensor& tensor) {
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), owner->nbytes(), c10::DataPtr(owner->mutable_data(), owner, release, device),
      device.is_cuda() ? &allocator : c10::GetCPUAllocator(), /*resizable=*/true);
  c10::DispatchKeySet keys(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto other = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  other.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  other._set_conj(tensor.is_conj());
  other._set_neg(tensor.is_neg());
  return other;
}

Tensor on_the_host(const Tensor& tensor) { return tensor.is_cuda() ? seen_on(c10::kCPU, tensor) : tensor; }

// The CPU's kernels must not be seen by a mode or by autograd, which have dealt with the call already.
c10::impl::ExcludeDispatchKeyGuard unseen() { return {c10::python_ks | c10::autograd_dispatch_keyset}; }

void make_room(const Tensor& tensor) {
  if (!tensor.numel()) return;
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes <= storage->nbytes()) return;
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  auto larger = allocator.allocate(bytes);
  if (storage->nbytes()) std::memcpy(larger.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(larger));
  storage->set_nbytes(bytes);
}

Tensor empty(IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>, std::optional<Device>,
             std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;
}

Tensor& set_in(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "a tensor on cuda cannot take a storage on another device");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  make_room(tensor);
  return tensor;
}

Tensor& set_to_all_of(Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_in(tensor, std::move(storage), 0, {length}, {});
}

Tensor& copy(Tensor& target, const Tensor& source, bool) {
  auto guard = unseen();
  on_the_host(target).copy_(on_the_host(source));
  return target;
}

// Applies `convert` to each tensor of an argument or a result.
template <typename Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  auto if_defined = [&](const Tensor& tensor) { return tensor.defined() ? convert(tensor) : tensor; };
  if (value.isTensor()) {
    value = if_defined(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> converted;
    for (const Tensor& tensor : value.toTensorVector()) converted.push_back(if_defined(tensor));
    value = converted;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> converted;
    for (const auto& tensor : value.toOptionalTensorVector()) converted.push_back(tensor ? if_defined(*tensor) : tensor);
    value = converted;
  }
}

// Every other operation runs the CPU's kernel on the same memory.
void with_the_cpu_s_kernel(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  auto guard = unseen();
  const auto& schema = operation.schema();
  std::vector<std::pair<Tensor, Tensor>> twins;

  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
    TORCH_CHECK(!value->isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (value->isDevice()) *value = Device(c10::kCPU);
    bool are_indices = !value->isTensor() && schema.name().find("index") != std::string::npos;
    convert_tensors(*value, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) {
        TORCH_CHECK(tensor.dim() == 0 || are_indices,
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", schema.name());
        return tensor;
      }
      for (auto& [own, twin] : twins)
        if (own.is_same(tensor)) return twin;
      return twins.emplace_back(tensor, on_the_host(tensor)).second;
    });
  }

  operation.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  // The kernel may have resized a tensor that it writes.
  for (auto& [own, twin] : twins) {
    if (own.sizes() != twin.sizes() || own.strides() != twin.strides())
      own.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    if (own.storage().data() != twin.storage().data()) {
      make_room(own);
      on_the_host(own).copy_(twin);
    }
  }
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    convert_tensors(*value, [&](const Tensor& result) {
      for (auto& [own, twin] : twins)
        if (twin.is_same(result)) return own;
      return seen_on(kGpu, result);
    });
  }
}

auto boxed() { return torch::CppFunction::makeFromBoxedFunction<&with_the_cpu_s_kernel>(); }

}  // namespace

namespace at {

// torch finds the hooks by this name. It says that it has cuDNN, so that torch takes those branches too.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 90000; }
  long versionRuntimeCuDNN() const override { return 90000; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

REGISTER_ALLOCATOR(c10::kCUDA, &allocator);
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(boxed()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("set_.source_Storage", set_to_all_of);
  library.impl("set_.source_Storage_storage_offset", set_in);
  // A view must share the storage itself, and not only its memory.
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // These would otherwise choose among back ends that this build lacks.
  for (auto name : {"convolution", "convolution_backward", "native_group_norm"}) library.impl(name, boxed());
}
