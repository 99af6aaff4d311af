// What torch asks of a backend besides operators: devices, streams, memory figures.
#pragma once

#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "counters.h"
#include "generator.h"

namespace mps_sim {

// Work finishes before an operator returns, so streams and events have nothing to wait for.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::DeviceType type() const override { return c10::kMPS; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { count("sync", "synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { count("sync", "synchronize"); }
};

inline std::pair<unsigned, unsigned> macos_version;

struct Hooks final : at::MPSHooksInterface {
  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return macos_version >= std::pair(major, minor);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getMPSDeviceAllocator() const override { return allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void deviceSynchronize() const override { count("sync", "synchronize"); }
  void setMemoryFraction(double ratio) const override { high_watermark = ratio; }
  size_t getRecommendedMaxMemory() const override { return recommended_bytes; }
  size_t getCurrentAllocatedMemory() const override { return live_bytes; }
  // Like a caching allocator, the driver's figure is the peak since the cache was last emptied.
  size_t getDriverAllocatedMemory() const override { return peak_bytes; }
  void emptyCache() const override { peak_bytes = live_bytes.load(); }
};

// torch caches each hooks object in a function-local static, possibly before this library loads,
// so the registry cannot replace it. The objects hold no state and are rebuilt in place.
template <class Replacement, class Base>
void replace_hooks(const Base& current) {
  static_assert(sizeof(Replacement) == sizeof(void*), "hooks must consist of a vtable pointer only");
  new (const_cast<Base*>(&current)) Replacement();
}

}  // namespace mps_sim
