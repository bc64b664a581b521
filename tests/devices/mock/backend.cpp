// Two CUDA devices for a PyTorch that was built without CUDA. Their memory is the host's and their
// kernels are the CPU's. All above the kernels is PyTorch's own CUDA code.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

namespace {

using namespace c10;
using at::Tensor;
using Names = const std::set<std::string>;

constexpr DeviceIndex kDevices = 2;
thread_local DeviceIndex selected = 0;
bool has_float64 = true;
std::atomic<int> assertions = 0;  // Kernels that failed. On a GPU, that ends all use of it.
std::atomic<int> waits = 0;  // Calls for which the host would have waited for a device.

Device resolve(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return {kCUDA, index < 0 ? selected : index};
}

struct Selector final : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return resolve(-1); }
  void setDevice(Device device) const override { selected = resolve(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { selected = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(selected, resolve(device.index()).index())};
  }
  // Every kernel has ended when its call returns, so streams and events have nothing to do.
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, resolve(device.index()));
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Each live stretch of the devices' memory, by its start. The mock driver checks pointers here.
using Allocations = std::multimap<char*, std::pair<size_t, DeviceIndex>>;
auto* allocations = new Allocations;
auto* allocations_lock = new std::mutex;

struct Held {
  Storage owner;
  std::optional<Allocations::iterator> entry;
  ~Held() {
    std::lock_guard guard(*allocations_lock);
    if (entry) allocations->erase(*entry);
  }
};

// The bytes of `owner`, said to be on `device`. They keep `owner` alive.
DataPtr relabelled(const Storage& owner, Device device) {
  auto* held = new Held{owner};
  char* start = static_cast<char*>(owner.data_ptr().get());
  if (device.is_cuda() && start) {
    std::lock_guard guard(*allocations_lock);
    held->entry = allocations->insert({start, {owner.nbytes(), device.index()}});
  }
  return DataPtr(start, held, [](void* held) { delete static_cast<Held*>(held); }, device);
}

struct HostMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    return relabelled(Storage(Storage::use_byte_size_t(), bytes, GetCPUAllocator()), resolve(-1));
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} host_memory;

struct DeviceGenerator final : GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)) {}
  uint64_t seed() override { return inner.seed(); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  void set_current_seed(uint64_t value) override { inner.set_current_seed(value); }
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t) override {}
  intrusive_ptr<TensorImpl> get_state() const override { return inner.get_state().getIntrusivePtr(); }
  void set_state(const TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->inner = inner.clone();
    return copy;
  }
};

// Never destroyed: Python's wrappers of these outlive the library's destructors.
auto* default_generators = new std::array<at::Generator, kDevices>;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return selected; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return (*default_generators)[resolve(index).index()];
  }
  // The first generator of each device is its default one, which is how Python gets a handle on it.
  at::Generator getNewGenerator(DeviceIndex index) const override {
    auto generator = at::make_generator<DeviceGenerator>(index);
    auto& slot = (*default_generators)[resolve(index).index()];
    if (!slot.defined()) slot = generator;
    return generator;
  }
};

void copy_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(
      source.sizes(), source.strides(), source.storage_offset());
}

// The device's and the host's names for the same memory, for the length of one kernel.
class Aliases {
 public:
  // The name on `side` of `storage`, which is on the other side.
  Storage across(const Storage& storage, Device side) {
    for (auto& pair : storages_)
      if (pair[!side.is_cpu()].is_alias_of(storage)) return pair[side.is_cpu()];
    Storage other(Storage::use_byte_size_t(), storage.nbytes(), relabelled(storage, side),
                  side.is_cpu() ? GetCPUAllocator() : &host_memory, /*resizable=*/true);
    storages_.push_back(side.is_cpu() ? std::array{storage, other} : std::array{other, storage});
    return other;
  }

  Tensor across(const Tensor& tensor, Device side) {
    for (auto& pair : tensors_)
      if (pair[!side.is_cpu()].is_same(tensor)) return pair[side.is_cpu()];
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.has_storage(), "the mock device has no sparse tensors");
    TORCH_CHECK_TYPE(has_float64 || side.is_cpu() || tensor.scalar_type() != kDouble,
                     "the mock device has no float64");
    DispatchKeySet keys(side.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
    Tensor other = at::detail::make_tensor<TensorImpl>(
        across(tensor.storage(), side),
        tensor._is_zerotensor() ? keys.add(DispatchKey::ZeroTensor) : keys, tensor.dtype());
    copy_layout(other, tensor);
    other._set_neg(tensor.is_neg());
    other._set_conj(tensor.is_conj());
    tensors_.push_back(side.is_cpu() ? std::array{tensor, other} : std::array{other, tensor});
    return other;
  }

  // A kernel may resize its arguments, or point them at other memory.
  void follow_the_host() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(relabelled(host, device.device()));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      Storage now = across(host.storage(), device.device());
      if (!now.is_alias_of(device.storage())) device.unsafeGetTensorImpl()->set_storage_keep_dtype(now);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        copy_layout(device, host);
    }
  }

 private:
  std::vector<std::array<Storage, 2>> storages_;  // the device's, then the host's
  std::vector<std::array<Tensor, 2>> tensors_;
};

template <class Change>
IValue map_items(const IValue& value, const Change& change) {
  if (!value.isList()) return change(value);
  impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(change(item));
  return list;
}

bool holds_tensor(const IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// Whether CUDA's kernel would take `tensor`, which is on the host, beside tensors on a device.
bool may_be_on_host(const OperatorHandle& op, const Argument& argument, const Tensor& tensor) {
  static Names indexing{"aten::index", "aten::_index_put_impl_"};
  static Names take_scalars{"aten::fill_", "aten::masked_fill_", "aten::index_fill_", "aten::where",
                            "aten::normal", "aten::floor_divide", "aten::floor_divide_"};
  const auto& name = op.schema().name();
  if (indexing.count(name) && argument.name() == "indices") return true;
  if (tensor.dim() || (argument.alias_info() && argument.alias_info()->isWrite())) return false;
  return op.hasTag(at::Tag::pointwise) || indexing.count(name) || take_scalars.count(name);
}

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  static Names cross_devices{"aten::copy_", "aten::_ctc_loss", "aten::_ctc_loss_backward"};
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  const size_t base = stack->size() - arguments.size();
  const bool copies_to_host = name == "aten::copy_" && (*stack)[base].toTensor().is_cpu();
  static Names read_on_host{"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"};
  waits += copies_to_host || read_on_host.count(name);

  Aliases aliases;
  std::vector<Device> places;
  for (size_t i = 0; i < arguments.size(); i++) {
    IValue& slot = (*stack)[base + i];
    slot = map_items(slot, [&](const IValue& item) -> IValue {
      if (item.isDevice() && item.toDevice().is_cuda()) {
        places.push_back(resolve(item.toDevice().index()));
        return Device(kCPU);
      }
      if (item.isStorage()) {
        places.push_back(item.toStorage().device());
        return aliases.across(item.toStorage(), kCPU);
      }
      if (!holds_tensor(item)) return item;
      const Tensor& tensor = item.toTensor();
      if (tensor.is_cuda() || !may_be_on_host(op, arguments[i], tensor)) places.push_back(tensor.device());
      return tensor.is_cuda() ? aliases.across(tensor, kCPU) : tensor;
    });
  }
  auto first = std::find_if(places.begin(), places.end(), [](Device d) { return d.is_cuda(); });
  const Device home = first == places.end() ? resolve(-1) : *first;
  for (Device place : places)
    TORCH_CHECK(place == home || cross_devices.count(name), "Expected all tensors to be on the same "
                "device, but found at least two devices, ", home, " and ", place, "! (", name, ")");

  if (auto index = op.schema().argumentIndexWithName("generator")) {
    IValue& slot = (*stack)[base + *index];
    auto generator = slot.isNone() ? (*default_generators)[home.index()] : slot.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but "
                "found '", generator.device().type(), "'");
    slot = generator.get<DeviceGenerator>()->inner;
  }
  try {
    impl::ExcludeDispatchKeyGuard plain(autocast_dispatch_keyset | autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const Error&) {
    assertions++;
    throw;
  }
  aliases.follow_the_host();
  if (copies_to_host) return;
  for (size_t i = base; i < stack->size(); i++)
    (*stack)[i] = map_items((*stack)[i], [&](const IValue& item) -> IValue {
      return holds_tensor(item) ? aliases.across(item.toTensor(), home) : item;
    });
}

}  // namespace

extern "C" {

int selected_device() { return selected; }
int assertions_so_far() { return assertions; }
int waits_so_far() { return waits; }
void select_device(int index) { selected = index; }
void allow_float64(int allowed) { has_float64 = allowed; }

// Gives the device whose memory holds `address`, or -1.
int find_allocation(char* address, char** start, size_t* size) {
  std::lock_guard guard(*allocations_lock);
  auto found = allocations->upper_bound(address);
  if (found == allocations->begin()) return -1;
  --found;
  *start = found->first, *size = found->second.first;
  return address < *start + *size ? found->second.second : -1;
}

void install() {
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Selector);
  SetAllocator(kCUDA, &host_memory);
  // PyTorch picks its hooks once, at import. Neither class has data, so ours fit in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;

  // These have one kernel for all devices, which picks the device's code without the dispatcher.
  Names shared{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  auto& dispatcher = Dispatcher::singleton();
  for (const OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    // The CPU's dropout takes no generator, so it would draw from the host's.
    if (!op || !name.name.starts_with("aten::") || name.name == "aten::native_dropout") continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !shared.count(name.name)) continue;
    auto kernel = KernelFunction::makeFromBoxedFunction<&run_on_host>();
    new RegistrationHandleRAII(dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, {}, nullptr, "mock"));
  }
}
}
