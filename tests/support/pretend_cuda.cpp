// A CUDA backend for a machine that has none. Its tensors are ordinary ones in host memory, labelled cuda:0. Each
// kernel takes the labels off, runs the CPU's kernel, and puts them back. Autograd, autocast and everything else above
// the kernels is torch's own, and takes the paths that it takes on a GPU.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using namespace c10;
using at::Tensor;

extern "C" {
std::atomic<int64_t> allocated_bytes, peak_bytes;
int warns_of_syncs;
}

namespace {

const Device kCard(kCUDA, 0), kHost(kCPU);

// Memory

struct Allocation {
  DataPtr memory;
  int64_t size;
  intptr_t side_write = 0;  // the number of the last write to it from a side stream
};

void release(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  allocated_bytes -= allocation->size;
  delete allocation;
}

void label(StorageImpl* storage, Device device) {
  DataPtr& memory = storage->mutable_data_ptr();
  if (device == kCard && memory.get_deleter() != &release) {
    void* address = memory.get();
    auto* allocation = new Allocation{std::move(memory), int64_t(storage->nbytes())};
    peak_bytes = std::max(peak_bytes.load(), allocated_bytes += allocation->size);
    memory = DataPtr(address, allocation, &release, device);
  }
  memory.unsafe_set_device(device);
}

void label(const std::vector<Tensor>& tensors, Device device) {
  for (const Tensor& tensor : tensors) {
    TensorImpl* own = tensor.unsafeGetTensorImpl();
    label(own->storage().unsafeGetStorageImpl(), device);
    own->set_storage_keep_dtype(own->storage());  // a tensor takes its device from its storage
    own->_change_backend_component_keys(device);
  }
}

// Streams. Work is done at once, but what a side stream has written stays out of bounds until it has been waited for.

thread_local StreamId current_stream = 0;
std::atomic<intptr_t> side_writes = 0, finished_writes = 0;

void finish_up_to(intptr_t write) { finished_writes = std::max(finished_writes.load(), write); }

intptr_t& side_write(const StorageImpl* storage) {
  return static_cast<Allocation*>(storage->data_ptr().get_context())->side_write;
}

Stream stream_of(StreamId id) { return Stream(Stream::UNSAFE, kCard, id); }

struct Streams : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  Stream getStream(Device) const noexcept override { return stream_of(current_stream); }
  Stream getDefaultStream(Device) const override { return stream_of(0); }
  Stream getNewStream(Device, int) const override { return stream_of(1); }
  Stream exchangeStream(Stream next) const noexcept override {
    return stream_of(std::exchange(current_stream, next.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(stream.id() ? side_writes.load() : 0);
  }
  void block(void* event, const Stream& waiting) const override {
    if (!waiting.id()) synchronizeEvent(event);
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override { finish_up_to(reinterpret_cast<intptr_t>(event)); }
  void synchronizeStream(const Stream& stream) const override { finish_up_to(stream.id() ? side_writes.load() : 0); }
  void synchronizeDevice(DeviceIndex) const override { finish_up_to(side_writes); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Streams);

// Kernels

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  for (const IValue& each : value.isList() ? value.toListRef() : ArrayRef<IValue>(value))
    if (each.isTensor() && each.toTensor().defined()) found.push_back(each.toTensor());
  return found;
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool copies = name == "aten::copy_";
  const bool views = schema.returns().size() == 1 && schema.returns()[0].alias_info() && !schema.is_mutable();
  const size_t first = stack->size() - schema.arguments().size();
  // The host must wait for a value, or for a result whose size depends on values. Indexing's does only with a mask.
  bool syncs = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index");
  std::vector<Tensor> on_card, on_host;

  for (size_t number = 0; number < schema.arguments().size(); ++number) {
    const Argument& argument = schema.arguments()[number];
    IValue& value = (*stack)[first + number];
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indexes = argument.name() == "indices" && value.isList();
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu', in ", name);
    if (value.isDevice()) value = kHost;
    if (argument.name() == "output_size" && value.isInt()) syncs = false;
    for (const Tensor& tensor : tensors_in(value)) {
      syncs |= indexes && (tensor.is_cpu() || tensor.scalar_type() == kBool);
      if (!tensor.is_cuda()) {
        const bool is_number = tensor.dim() == 0 && !written && !value.isList();
        TORCH_CHECK(copies || is_number || (indexes && !on_card.empty()),
                    "Expected all tensors to be on the same device, but ", name, " got `", argument.name(), "` on ",
                    tensor.device(), " and others on cuda:0");
        syncs |= copies && !stack->back().toBool();
        on_host.push_back(tensor);
        continue;
      }
      on_card.push_back(tensor);
      const StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
      if (views) continue;
      TORCH_CHECK(storage->nbytes() || !tensor.numel(), name, " got a tensor whose memory has been freed");
      TORCH_CHECK(current_stream || side_write(storage) <= finished_writes, name,
                  " did not wait for another stream's write");
      if (current_stream && written) side_write(storage) = ++side_writes;
    }
  }
  if (syncs && warns_of_syncs) TORCH_WARN("called a synchronizing CUDA operation");

  label(on_card, kHost);
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (...) {
    label(on_card, kCard);
    throw;
  }
  for (size_t number = first; number < stack->size(); ++number)
    for (const Tensor& result : tensors_in((*stack)[number]))
      if (std::none_of(on_host.begin(), on_host.end(), [&](const Tensor& given) { return given.is_same(result); }))
        on_card.push_back(result);
  label(on_card, kCard);
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Gives CUDA a kernel wherever the CPU has one, and for the composite operators that would look for CUDA's libraries.
extern "C" void register_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    const auto op = Dispatcher::singleton().findSchema(name);
    const bool picks_library = name.name == "aten::copy_" || name.name == "aten::convolution" ||
                               name.name == "aten::convolution_backward";
    if (op && name.getNamespace() == "aten" && (picks_library || op->hasKernelForDispatchKey(DispatchKey::CPU)))
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

// New memory holds NaN. Returns false if another stream may still be writing to the old.
extern "C" int resize_storage(StorageImpl* storage, size_t size) {
  if (side_write(storage) > finished_writes) return false;
  DataPtr memory = GetCPUAllocator()->allocate(size);
  if (size) std::memset(memory.get(), 0xff, size);
  if (const size_t kept = std::min(size, storage->nbytes())) std::memcpy(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
  label(storage, kCard);
  return true;
}
