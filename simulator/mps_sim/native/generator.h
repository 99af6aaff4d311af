// The device's random generator: a CPU generator with a stream of its own.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include "memory.h"

namespace mps_sim {

struct Generator final : c10::GeneratorImpl {
  at::Generator host;

  explicit Generator(at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::MPS)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(host.clone()); }
};

inline const at::Generator& default_generator() {
  static const auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

// Swaps the device's random state into the default CPU generator, for kernels that can use no other.
class BorrowedStream {
 public:
  BorrowedStream() { swap(); }
  ~BorrowedStream() { swap(); }

 private:
  static void swap() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Generator mps = default_generator().get<Generator>()->host;
    const at::Tensor state = cpu.get_state();
    cpu.set_state(mps.get_state());
    mps.set_state(state);
  }
};

}  // namespace mps_sim
