// What sampling and search share: points, distances, and a check of the input.
// The host joins bits.metal, this file and the op's own files, in that order.
//
// A batch of clouds is one row-major array of shape (count, dim), with a sorted cloud number for each point.
// With THREE_D defined, dim is 3 at compile time, and a Point holds its coordinates in registers.

// Without fused multiply-adds, distances equal those of the plain torch version bit for bit.
#pragma METAL fp contract(off)

#ifdef THREE_D
struct Point { float at[3]; };
inline uint num_axes(long) { return 3; }
inline Point load_point(device const float* points, uint index, uint) {
  return {{points[index * 3], points[index * 3 + 1], points[index * 3 + 2]}};
}
#else
struct Point { device const float* at; };
inline uint num_axes(long dim) { return uint(dim); }
inline Point load_point(device const float* points, uint index, uint dim) { return {points + index * dim}; }
#endif

// The indices from `first` up to, but not including, `stop`.
struct Range { uint first, stop; };

// Returns the "key" of a distance: the bits of its square, as an int. Keys are in the same order as distances, and
// leave -1 and INT_MAX free as marks that are below and above them all.
// The coordinates of `a` lie `stride` apart.
inline int distance_key(Point a, Point b, uint dim, uint stride = 1) {
  float sum = 0.0f;
  for (uint axis = 0; axis < dim; ++axis) {
    const float difference = a.at[axis * stride] - b.at[axis];
    sum = sum + difference * difference;
  }
  return as_type<int>(sum);
}

// Returns the key of the distance from a point to a bounding box. No point in the box has a smaller key, even after
// rounding, because each operation in distance_key rounds monotonically.
// The box's bounds lie `stride` apart: the lower and the upper bound of the first axis, then of the second, and so on.
inline int box_key(Point a, device const float* box, uint stride, uint dim) {
  float sum = 0.0f;
  for (uint axis = 0; axis < dim; ++axis) {
    const float below = box[2 * axis * stride] - a.at[axis];
    const float above = a.at[axis] - box[(2 * axis + 1) * stride];
    const float gap = max(max(below, above), 0.0f);
    sum = sum + gap * gap;
  }
  return as_type<int>(sum);
}

// Checks one point in each thread, and writes a report into the zeroed `buffer`, from `offset` on:
//   report[0]    1 if a coordinate is NaN or infinite
//   report[1]    1 if the batch is unsorted or negative
// If `max_starts` is not 0, the report goes on:
//   report[2]    the number of clouds after the first
//   report[3..]  the index of the first point of up to `max_starts` of those, in no order
kernel void inspect_clouds(device const float* points, device const long* batch, device atomic_int* buffer,
                           constant long& offset, constant long& count, constant long& dim, constant long& has_batch,
                           constant long& max_starts, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  device atomic_int* report = buffer + offset;
  // The test reads the exponent's bits, because fast math would drop a call of isnan.
  for (uint axis = 0; axis < num_axes(dim); ++axis) {
    const uint exponent = as_type<uint>(points[id * num_axes(dim) + axis]) & 0x7f800000u;
    if (exponent == 0x7f800000u) atomic_store_explicit(report, 1, memory_order_relaxed);
  }
  if (!has_batch) return;
  const long previous = id ? batch[id - 1] : 0;
  if (batch[id] < previous) atomic_store_explicit(report + 1, 1, memory_order_relaxed);
  if (max_starts && id && batch[id] != previous) {
    const int slot = atomic_fetch_add_explicit(report + 2, 1, memory_order_relaxed);
    if (slot < max_starts) atomic_store_explicit(report + 3 + slot, int(id), memory_order_relaxed);
  }
}
