// Describes a tensor by what decides its route through torch's MPS code: its dtype, its strides and its offset.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace mps_sim {

// Returns the order of a tensor's elements in memory, or nothing if it is contiguous.
inline std::string stride_pattern(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return "";
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) == 0) return " broadcast";
  }
  return tensor.is_non_overlapping_and_dense() ? " permuted" : " sliced";
}

// Returns text such as "*Float sliced offset". A star marks a tensor that the operator writes.
inline std::string pattern(const at::Tensor& tensor, bool written) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return "number";
  return c10::str(written ? "*" : "", tensor.is_mps() ? "" : "cpu ", tensor.scalar_type(),
                  stride_pattern(tensor), tensor.storage_offset() && tensor.numel() ? " offset" : "");
}

}  // namespace mps_sim
