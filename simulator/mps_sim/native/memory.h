// Device memory: host memory that is labelled mps:0.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <atomic>

#include "poison.h"

namespace mps_sim {

inline const c10::Device kDevice(c10::kMPS, 0);
inline std::atomic<int64_t> live_bytes{0}, peak_bytes{0};

// Relabels host memory as device memory without copying it.
inline c10::DataPtr adopt(c10::Storage host) {
  struct Block {
    c10::Storage host;
    int64_t bytes;
  };
  void* data = host.mutable_data();
  const auto bytes = static_cast<int64_t>(host.nbytes());
  const int64_t now = live_bytes += bytes;
  for (int64_t peak = peak_bytes; now > peak && !peak_bytes.compare_exchange_weak(peak, now);) {
  }
  auto release = [](void* context) {
    auto* block = static_cast<Block*>(context);
    live_bytes -= block->bytes;
    delete block;
  };
  return {data, new Block{std::move(host), bytes}, release, kDevice};
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    poison(host.mutable_data(), bytes);
    return adopt(std::move(host));
  }
  void copy_data(void* dest, const void* src, size_t bytes) const override {
    default_copy_data(dest, src, bytes);
  }
};

// Never freed: tensors can outlive this library's static objects.
inline Allocator* const allocator = new Allocator;

}  // namespace mps_sim
