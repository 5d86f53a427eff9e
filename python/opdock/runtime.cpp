// The device "opdock" on PyTorch's C++ interfaces. It holds no logic of an operator, and calls the
// host through `Host`. `build.py` compiles it once for the installed PyTorch.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/profiler/stubs/base.h>
#include <torch/library.h>

#include <cstring>
#include <map>

// Their header includes all of ATen, which would double the time to compile.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, c10::DeviceType);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType);
} // namespace at::autocast

namespace {

using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::OperatorHandle;
using c10::Stack, c10::Stream;

// `interface.rs` defines the types from here to `Host`, and says what each part means.
enum class Tag : int32_t { None, Bool, Int, Real, Text, Device, Tensor, List, Generator, Argument, Foreign };
enum class Status : int32_t { Done, Refused, Failed };

struct Item {
  Tag tag = Tag::None;
  int32_t device = 0, dtype = 0;
  uint64_t word = 0, length = 0;
  const void* items = nullptr;
  const int64_t* strides = nullptr;
};

struct Call {
  const Item* arguments;
  size_t count;
  int32_t device;
  bool float_is_default;
  void* results;
  void (*give)(void* results, const Item*) noexcept;
};

struct Memory {
  uint64_t in_use, peak, pooled, free, total;
};

struct RandomState {
  uint64_t seed, calls;
};

struct Host {
  Status (*call)(const void* kernel, const Call*);
  Status (*check_device)(int32_t);
  Status (*synchronize)(int32_t);
  Status (*allocate)(int32_t device, size_t bytes, void** handle);
  void (*release)(void* handle);
  Status (*copy)(void* target, const void* source, size_t bytes);
  Status (*memory)(int32_t device, Memory*);
  Status (*reset_peak)(int32_t device);
  Status (*empty_pools)();
  Status (*pin)(int32_t device, size_t bytes, void** address);
  void (*unpin)(void* address);
  bool (*is_pinned)(const void* address);
  Status (*record)(int32_t device, bool timed, void** event);
  Status (*wait)(const void* event);
  Status (*query)(const void* event, bool* complete);
  Status (*elapsed)(const void* start, const void* end, double* seconds);
  void (*forget)(void* event);
  Status (*random_state)(RandomState*);
  Status (*set_random_state)(RandomState);
  int32_t max_devices;
};

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int32_t kMeta = -1;
// No tensor has this key, so it can hold what Python does with a call that the host refuses.
constexpr auto kRefused = DispatchKey::PrivateUse3;

const Host* host;
thread_local DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, 128> current_streams;

// Python raises the host's failure, so that it has its own class.
void check(Status status) {
  if (status != Status::Done) {
    Stack none;
    c10::Dispatcher::singleton().findSchemaOrThrow("opdock::_raise", "").callBoxedForDispatchKey(kRefused, none);
  }
}

DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : current_device;
}

// Every stream of a device is its one queue, so none ever has to wait for another.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  // Autograd starts a thread for each device at the first backward pass, and more may open later.
  DeviceIndex deviceCount() const noexcept override { return host->max_devices; }
  Device getDevice() const override { return {kType, current_device}; }
  // Autograd's idle threads select their devices, so an index is checked only when it is used.
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }
  void synchronizeDevice(DeviceIndex index) const override { check(host->synchronize(index_of({kType, index}))); }

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, {kType, index_of(device)}, id); }
  Stream getStream(Device device) const override { return stream(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> latest;
    return stream(device, ++latest);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[index_of(next.device())], next.id()));
  }
  // No `override`: older releases lack it.
  void waitStream(const Stream&, const Stream&) const {}
  void synchronizeStream(const Stream& stream) const override { synchronizeDevice(stream.device_index()); }
  bool queryStream(const Stream& stream) const override { return queryEvent(mark(stream.device_index(), false).get()); }

  static std::shared_ptr<void> mark(DeviceIndex index, bool timed) {
    void* event;
    check(host->record(index, timed, &event));
    return {event, host->forget};
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag flag) const override {
    void* next;
    check(host->record(index_of(stream.device()), static_cast<int>(flag) & 1, &next));
    host->forget(std::exchange(*event, next));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { host->forget(event); }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override { check(host->wait(event)); }
  bool queryEvent(void* event) const override {
    bool complete;
    check(host->query(event, &complete));
    return complete;
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    double seconds;
    check(host->elapsed(start, end, &seconds));
    return seconds * 1e3;
  }
} guard;

struct Allocator final : c10::DeviceAllocator {
  static c10::DataPtr own(void* handle, DeviceIndex index) { return {handle, handle, host->release, {kType, index}}; }
  c10::DataPtr allocate(size_t bytes) override {
    void* handle = nullptr;
    check(bytes ? host->allocate(current_device, bytes, &handle) : host->check_device(current_device));
    return own(handle, current_device);
  }
  c10::DeleterFnPtr raw_deleter() const override { return host->release; }
  void copy_data(void* target, const void* source, size_t bytes) const override { check(host->copy(target, source, bytes)); }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, Stream) override {}
  void emptyCache(c10::MempoolId_t) override { check(host->empty_pools()); }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex index) override { check(host->reset_peak(index)); }
  static Memory memory(DeviceIndex index) {
    Memory memory;
    check(host->memory(index, &memory));
    return memory;
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    const Memory bytes = memory(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto &allocated = stats.allocated_bytes[0], &reserved = stats.reserved_bytes[0];
    allocated.current = bytes.in_use;
    allocated.peak = bytes.peak;
    reserved.current = bytes.in_use + bytes.pooled;
    reserved.peak = std::max(reserved.current, allocated.peak);
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const Memory bytes = memory(index);
    return {bytes.free, bytes.total};
  }
};

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address;
    check(host->pin(current_device, bytes, &address));
    return {address, address, host->unpin, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return host->unpin; }
  void copy_data(void* target, const void* source, size_t bytes) const override { default_copy_data(target, source, bytes); }
  // The host itself keeps a buffer until its copies have ended.
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override { check(host->empty_pools()); }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

// Tensors may be freed after the destructors of statics have run.
Allocator& allocator = *new Allocator;
PinnedAllocator& pinned_allocator = *new PinnedAllocator;

// A state of its own, or else the host's, which all devices share.
struct Generator final : c10::GeneratorImpl {
  static constexpr uint8_t kVersion = 1;
  std::optional<RandomState> own;

  Generator(DeviceIndex index, std::optional<RandomState> own)
      : GeneratorImpl({kType, index}, c10::DispatchKeySet(DispatchKey::PrivateUse1)), own(own) {}
  RandomState read() const {
    RandomState shared;
    return own ? *own : (check(host->random_state(&shared)), shared);
  }
  void write(RandomState state) { own ? void(own = state) : check(host->set_random_state(state)); }

  void set_current_seed(uint64_t seed) override { write({seed, 0}); }
  uint64_t current_seed() const override { return read().seed; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), current_seed(); }
  void set_offset(uint64_t calls) override { write({current_seed(), calls}); }
  uint64_t get_offset() const override { return read().calls; }
  GeneratorImpl* clone_impl() const override { return new Generator(device_.index(), read()); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const RandomState state = read();
    at::TensorBase bytes = at::detail::empty_cpu({1 + sizeof state}, at::kByte);
    *bytes.mutable_data_ptr<uint8_t>() = kVersion;
    std::memcpy(bytes.mutable_data_ptr<uint8_t>() + 1, &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    RandomState state;
    at::detail::check_rng_state(bytes);
    const auto* data = static_cast<const uint8_t*>(bytes.data());
    TORCH_CHECK_VALUE(bytes.numel() == 1 + sizeof state && *data == kVersion, "this is no state of a generator of opdock");
    std::memcpy(&state, data + 1, sizeof state);
    write(state);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return guard.deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(DeviceIndex index) const override { exchangeDevice(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return guard.exchangeDevice({kType, index}).index(); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  bool isPinnedPtr(const void* address) const override { return host->is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    static const auto& shared = *new at::Generator(at::make_generator<Generator>(0, std::nullopt));
    return shared;
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index_of({kType, index}), RandomState{c10::default_rng_seed_val, 0});
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "this storage is not resizable");
    const c10::DeviceGuard on_device(storage.device());
    c10::DataPtr resized = allocator.allocate(bytes);
    allocator.copy_data(resized.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

// `torch.profiler` times each operator between two events.
struct Profiler final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;
  void record(DeviceIndex* device, Event* event, int64_t* cpu_ns) const override {
    if (device) *device = current_device;
    if (cpu_ns) *cpu_ns = c10::getTime();
    *event = Guard::mark(current_device, true);
  }
  float elapsed(const Event* start, const Event* end) const override { return 1e3 * guard.elapsedTime(start->get(), end->get(), 0); }
  bool enabled() const override { return true; }
  void synchronize() const override { guard.synchronizeDevice(current_device); }
  void onEachDevice(std::function<void(int)> each) const override { each(current_device); }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
};

Item foreign(const char* reason) {
  return {.tag = Tag::Foreign, .length = std::strlen(reason), .items = reason};
}

Item describe(const IValue& value);

Item describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_wrapped_number() && impl.is_cpu()) return describe(IValue(tensor.item()));
  if (!impl.is_privateuseone() && !impl.is_meta()) return foreign("a tensor is not on opdock");
  if (!impl.has_storage() || impl.is_nested() || impl.is_quantized()) return foreign("a tensor is not dense");
  if (impl.is_neg()) return foreign("a tensor is a negated view");
  // Asking for it as mutable ends any sharing with a lazy clone.
  auto* base = impl.is_meta() ? nullptr : static_cast<char*>(impl.storage().mutable_data());
  return {
      .tag = Tag::Tensor,
      .device = impl.is_meta() ? kMeta : impl.device().index(),
      .dtype = static_cast<int32_t>(tensor.scalar_type()),
      .word = base ? reinterpret_cast<uint64_t>(base) + impl.storage_offset() * impl.itemsize() : 0,
      .length = static_cast<uint64_t>(impl.dim()),
      .items = impl.sizes().data(),
      .strides = impl.strides().data()};
}

// Takes the generator's next state.
Item describe(at::Generator generator) {
  if (!generator.defined()) return {};
  if (generator.device().type() != kType) return foreign("it is given a generator of another device");
  const std::scoped_lock lock(generator.mutex());
  auto& own = generator.get<Generator>()->own;
  return own ? Item{.tag = Tag::Generator, .word = own->seed, .length = own->calls++} : Item{};
}

Item describe(const IValue& value) {
  if (value.isTensor()) return describe(value.toTensor());
  if (value.isInt()) return {.tag = Tag::Int, .word = static_cast<uint64_t>(value.toInt())};
  if (value.isDouble()) return {.tag = Tag::Real, .word = std::bit_cast<uint64_t>(value.toDouble())};
  if (value.isBool()) return {.tag = Tag::Bool, .word = value.toBool()};
  if (value.isNone()) return {};
  if (value.isString()) return {.tag = Tag::Text, .length = value.toStringRef().size(), .items = value.toStringRef().data()};
  if (value.isGenerator()) return describe(value.toGenerator());
  if (!value.isDevice()) return foreign("opdock does not compute with an argument of this type");
  if (value.toDevice().is_meta()) return {.tag = Tag::Device, .device = kMeta};
  if (value.toDevice().type() != kType) return foreign("it asks for a device that is not opdock's");
  return {.tag = Tag::Device, .device = index_of(value.toDevice())};
}

at::Tensor adopt(const Item& result) {
  const c10::IntArrayRef shape(static_cast<const int64_t*>(result.items), result.length), strides(result.strides, result.length);
  const auto dtype = static_cast<at::ScalarType>(result.dtype);
  if (result.device == kMeta) return at::Tensor(at::detail::empty_strided_meta(shape, strides, dtype));
  const size_t bytes = at::detail::computeStorageNbytes(shape, strides, c10::elementSize(dtype));
  c10::Storage storage({}, bytes, Allocator::own(reinterpret_cast<void*>(result.word), result.device), &allocator, true);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  return tensor;
}

// An operator of the host's table.
struct TableKernel final : c10::OperatorKernel {
  const void* kernel;
  // It writes to its first list, of which autograd does not learn.
  bool writes_list;

  TableKernel(const void* kernel, bool writes_list) : kernel(kernel), writes_list(writes_list) {}

  struct Results {
    c10::ArrayRef<IValue> arguments;
    c10::SmallVector<IValue, 4> values;
  };

  static void give(void* to, const Item* result) noexcept {
    auto& [arguments, values] = *static_cast<Results*>(to);
    switch (result->tag) {
      case Tag::Tensor: return values.push_back(adopt(*result));
      case Tag::Argument: return values.push_back(arguments[result->word]);
      case Tag::Bool: return values.push_back(result->word != 0);
      case Tag::Int: return values.push_back(static_cast<int64_t>(result->word));
      case Tag::Real: return values.push_back(std::bit_cast<double>(result->word));
      case Tag::List: {
        c10::List<at::Tensor> list;
        for (const Item& item : c10::ArrayRef(static_cast<const Item*>(result->items), result->length)) list.push_back(adopt(item));
        return values.push_back(std::move(list));
      }
      default: return values.push_back(at::Tensor());
    }
  }

  void operator()(const OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    Results results{torch::jit::last(*stack, op.schema().arguments().size()), {}};
    const size_t count = results.arguments.size();
    size_t total = count;
    for (const IValue& argument : results.arguments) total += argument.isList() ? argument.toListRef().size() : 0;
    // The arguments, and then the items of their lists.
    c10::SmallVector<Item, 16> items(total);
    Item* next = items.data() + count;
    for (size_t index = 0; index < count; index++) {
      const IValue& argument = results.arguments[index];
      if (!argument.isList()) {
        items[index] = describe(argument);
        continue;
      }
      items[index] = {.tag = Tag::List, .length = argument.toListRef().size(), .items = next};
      for (const IValue& item : argument.toListRef()) *next++ = describe(item);
    }

    const Call call{items.data(), count, current_device, c10::get_default_dtype_as_scalartype() == at::kFloat, &results, give};
    const Status status = host->call(kernel, &call);
    if (status == Status::Refused) return op.callBoxedForDispatchKey(kRefused, *stack);
    check(status);
    for (const IValue& item : writes_list ? results.arguments[0].toListRef() : c10::ArrayRef<IValue>()) {
      if (!item.toTensor().is_inference()) item.toTensor().unsafeGetTensorImpl()->bump_version();
    }
    torch::jit::drop(*stack, count);
    for (IValue& value : results.values) stack->push_back(std::move(value));
  }
};

// For an operator that touches no element.
void as_on_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// PyTorch has derivatives only for the parts of `linear` and its kin.
void whole_unless_differentiated(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (c10::GradMode::is_enabled() || torch::autograd::ForwardADLevel::try_get_by_idx(0)) {
    return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
  }
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

enum class Cast { Lower, Float32, Widest };

template <Cast cast>
void autocast(const OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  const auto first = stack->end() - op.schema().arguments().size();
  auto dtype = cast == Cast::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (auto it = first; cast == Cast::Widest && it != stack->end(); ++it) {
    const bool counts = it->isTensor() && it->toTensor().defined() && it->toTensor().is_privateuseone();
    const auto own = counts ? it->toTensor().scalar_type() : dtype;
    if (c10::isFloatingType(own) && own != at::kDouble && own != dtype) dtype = at::kFloat;
  }
  for (auto it = first; it != stack->end(); ++it) {
    if (it->isTensor()) {
      *it = at::autocast::cached_cast(dtype, it->toTensor(), kType);
    } else if (it->isTensorList()) {
      c10::List<at::Tensor> list;
      for (const IValue& item : it->toListRef()) list.push_back(at::autocast::cached_cast(dtype, item.toTensor(), kType));
      *it = std::move(list);
    }
  }
  op.callBoxed(stack);
}

template <class Make>
at::Tensor create(std::optional<at::Layout> layout, std::optional<Device> device, std::optional<bool> pinned, Make make) {
  TORCH_CHECK(!pinned.value_or(false) && layout.value_or(at::kStrided) == at::kStrided, "a tensor on opdock is strided, and is not pinned");
  const c10::DeviceGuard on_device(device.value_or(Device(kType)));
  at::Tensor tensor(make(c10::DispatchKeySet(DispatchKey::PrivateUse1)));
  if (at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory()) {
    Stack stack{tensor};
    c10::Dispatcher::singleton().findSchemaOrThrow("opdock::_fill_new", "").callBoxedForDispatchKey(kRefused, stack);
  }
  return tensor;
}

at::Tensor empty(c10::IntArrayRef shape, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                 std::optional<Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  return create(layout, device, pinned, [&](auto keys) {
    return at::detail::empty_generic(shape, &allocator, keys, c10::dtype_or_default(dtype), format);
  });
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> layout, std::optional<Device> device, std::optional<bool> pinned) {
  return create(layout, device, pinned, [&](auto keys) {
    return at::detail::empty_strided_generic(shape, strides, &allocator, keys, c10::dtype_or_default(dtype));
  });
}

// A later kernel of an operator, as from a plugin that was loaded again, replaces the earlier.
void set_kernel(const char* name, const char* overload, DispatchKey key, c10::KernelFunction kernel) {
  static auto& handles = *new std::map<std::tuple<std::string, std::string, DispatchKey>, c10::RegistrationHandleRAII>;
  handles.erase({name, overload, key});
  auto handle = c10::Dispatcher::singleton().registerImpl({name, overload}, key, std::move(kernel), {}, nullptr, "opdock");
  handles.emplace(std::tuple(name, overload, key), std::move(handle));
}

} // namespace

extern "C" {

void opdock_install(const Host* table) {
  host = table;
  c10::impl::registerDeviceGuard(kType, &guard);
  c10::SetAllocator(kType, &allocator);
  at::setHostAllocator(kType, &pinned_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kType);
  torch::profiler::impl::registerPrivateUse1Methods(new Profiler);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  // The commonest views skip even the boxing of their arguments.
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
}

void opdock_set_table_kernel(const char* name, const char* overload, const void* kernel, bool writes_list) {
  auto functor = std::make_unique<TableKernel>(kernel, writes_list);
  set_kernel(name, overload, DispatchKey::PrivateUse1, c10::KernelFunction::makeFromBoxedFunctor(std::move(functor)));
}

// `role` is a `Role` of `_runtime.py`.
void opdock_set_role(const char* name, const char* overload, int role) {
  using Kernel = c10::KernelFunction;
  const std::pair<DispatchKey, Kernel> roles[] = {
      {DispatchKey::PrivateUse1, Kernel::makeFromBoxedFunction<as_on_cpu>()},
      {DispatchKey::AutogradPrivateUse1, Kernel::makeFromBoxedFunction<whole_unless_differentiated>()},
      {DispatchKey::AutocastPrivateUse1, Kernel::makeFromBoxedFunction<autocast<Cast::Lower>>()},
      {DispatchKey::AutocastPrivateUse1, Kernel::makeFromBoxedFunction<autocast<Cast::Float32>>()},
      {DispatchKey::AutocastPrivateUse1, Kernel::makeFromBoxedFunction<autocast<Cast::Widest>>()}};
  set_kernel(name, overload, roles[role].first, roles[role].second);
}

} // extern "C"
