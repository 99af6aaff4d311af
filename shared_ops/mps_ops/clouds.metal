// Points in ragged batches. Other kernels are appended to this file.
//
// With THREE_D defined, points have three coordinates and a query stays in registers.
// Distances are summed axis by axis without fused multiply-adds, so they equal the plain version's bit for bit.
#include <metal_stdlib>
using namespace metal;
#pragma METAL fp contract(off)

#ifdef THREE_D
struct Point { float at[3]; };
inline uint axes(long) { return 3; }
inline Point point(device const float* points, uint index, uint) {
  return {{points[index * 3], points[index * 3 + 1], points[index * 3 + 2]}};
}
#else
struct Point { device const float* at; };
inline uint axes(long dim) { return uint(dim); }
inline Point point(device const float* points, uint index, uint dim) { return {points + index * dim}; }
#endif

// A squared distance as its bits, which are in the same order and suit SIMD-group functions and ties.
inline int distance_key(Point a, Point b, uint dim) {
  float sum = 0.0f;
  for (uint axis = 0; axis < dim; ++axis) {
    const float step = a.at[axis] - b.at[axis];
    sum = sum + step * step;
  }
  return as_type<int>(sum);
}

// No point in the box has a smaller key, because every rounding above is monotonic.
// Its lower and upper bounds alternate, axis by axis, and lie `stride` apart.
inline int box_key(Point a, device const float* box, uint stride, uint dim) {
  float sum = 0.0f;
  for (uint axis = 0; axis < dim; ++axis) {
    const float below = box[2 * axis * stride] - a.at[axis], above = a.at[axis] - box[(2 * axis + 1) * stride];
    const float step = max(max(below, above), 0.0f);
    sum = sum + step * step;
  }
  return as_type<int>(sum);
}

inline uint votes(bool vote) { return uint(simd_vote::vote_t(simd_ballot(vote))); }

// Sets faults[0] if a coordinate is not finite, and faults[1] if the batch is unsorted or negative.
// Appends the index at which each cloud but the first starts to `starts`, whose first element counts them.
kernel void inspect_clouds(device const float* points, device const long* batch, device long* faults,
                           device atomic_int* starts, constant long& count, constant long& dim,
                           constant long& batched, constant long& most_starts, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  // By the bits, because fast math would drop a test for NaN.
  for (uint axis = 0; axis < axes(dim); ++axis) {
    if ((as_type<uint>(points[id * axes(dim) + axis]) & 0x7f800000u) == 0x7f800000u) faults[0] = 1;
  }
  if (!batched) return;
  const long previous = id ? batch[id - 1] : 0;
  if (batch[id] < previous) faults[1] = 1;
  if (most_starts && id && batch[id] != previous) {
    const int slot = atomic_fetch_add_explicit(starts, 1, memory_order_relaxed) + 1;
    if (slot <= most_starts) atomic_store_explicit(starts + slot, int(id), memory_order_relaxed);
  }
}
