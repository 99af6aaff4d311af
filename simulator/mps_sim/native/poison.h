// Marks memory that nothing has written yet.
#pragma once

#include <cstddef>

namespace mps_sim {

// The pattern reads as NaN in every float type and as a huge value in every integer type.
inline void poison(void* data, size_t bytes) {
  auto* out = static_cast<unsigned char*>(data);
  for (size_t i = 0; i < bytes; ++i) out[i] = i % 2 ? 0x7f : 0xff;
}

}  // namespace mps_sim
