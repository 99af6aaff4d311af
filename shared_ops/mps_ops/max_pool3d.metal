// 3-D max pooling over cubes, without padding. Needs voxels.metal.

inline uint pooled(long length, long window, long stride) { return uint(length - window) / uint(stride) + 1; }

// As on torch's CPU, the first of equal values wins, or else the last NaN. A winner is a place in its window.
kernel void max_pool3d_forward(device const float* values, device float* out, device uchar* winners,
                               constant long& count, constant long& depth, constant long& height, constant long& width,
                               constant long& window, constant long& stride, constant long& keep_winners,
                               uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint size = uint(window), step = uint(stride), rows = uint(height), columns = uint(width);
  const Voxel at = voxel_at(id, pooled(depth, window, stride), pooled(height, window, stride), pooled(width, window, stride));
  const uint corner = ((at.volume * uint(depth) + at.z * step) * rows + at.y * step) * columns + at.x * step;
  float best = -INFINITY;
  uint winner = 0, place = 0;
  for (uint z = 0; z < size; ++z) {
    for (uint y = 0; y < size; ++y) {
      for (uint x = 0; x < size; ++x, ++place) {
        const float value = values[corner + (z * rows + y) * columns + x];
        // By its bits, so that fast math cannot drop the test for NaN.
        if (value > best || (as_type<uint>(value) & 0x7fffffffu) > 0x7f800000u) {
          best = value;
          winner = place;
        }
      }
    }
  }
  out[id] = best;
  if (keep_winners != 0) winners[id] = uchar(winner);
}

// The first and the last window along an axis that hold a position. If none does, the first is the greater.
inline uint2 windows_over(uint position, uint size, uint step, uint windows) {
  return uint2(position < size ? 0u : (position - size) / step + 1, min(position / step, windows - 1));
}

// Each input voxel gathers from the windows that it won, so no atomics are needed.
kernel void max_pool3d_backward(device const float* grad_out, device const uchar* winners, device float* grad,
                                constant long& count, constant long& depth, constant long& height, constant long& width,
                                constant long& window, constant long& stride, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint size = uint(window), step = uint(stride);
  const uint planes = pooled(depth, window, stride), rows = pooled(height, window, stride);
  const uint columns = pooled(width, window, stride);
  const Voxel at = voxel_at(id, uint(depth), uint(height), uint(width));
  const uint2 zs = windows_over(at.z, size, step, planes), ys = windows_over(at.y, size, step, rows);
  const uint2 xs = windows_over(at.x, size, step, columns);
  float sum = 0.0f;
  for (uint z = zs.x; z <= zs.y; ++z) {
    for (uint y = ys.x; y <= ys.y; ++y) {
      for (uint x = xs.x; x <= xs.y; ++x) {
        const uint source = ((at.volume * planes + z) * rows + y) * columns + x;
        const uint place = ((at.z - z * step) * size + at.y - y * step) * size + at.x - x * step;
        if (uint(winners[source]) == place) sum += grad_out[source];
      }
    }
  }
  grad[id] = sum;
}
