// A 3-D convolution as a direct sum, and its epilogue. It needs epilogue.metal of the images, and FILTERS.
//
// A thread takes FILTERS filters at four voxels of one row. Those lie `lanes` apart, so that neighbouring threads touch
// neighbouring memory. `sizes` has, for the depth, the height and the width in turn: the input's side, the output's,
// the window, the stride and the padding.

struct Axis { uint side, out_side, window, stride, padding; };

inline Axis axis_of(device const int* sizes) {
  return {uint(sizes[0]), uint(sizes[1]), uint(sizes[2]), uint(sizes[3]), uint(sizes[4])};
}

kernel void direct_conv3d(device const float* x, constant long& x_step, device const float* weight,
                          device const int* sizes, device const float* scale, device const float* shift,
                          device const float* mean, device const float* variance, constant long& terms,
                          constant float& eps, constant long& activation, constant float& slope,
                          device const float* residual, constant long& residual_step, device float* out,
                          constant long& out_step, constant long& channels, constant long& filters,
                          uint3 id [[thread_position_in_grid]]) {
  const Axis deep = axis_of(sizes), down = axis_of(sizes + 5), across = axis_of(sizes + 10);
  const uint lanes = (across.out_side + 3) / 4, out_row = id.x / lanes, out_z = out_row / down.out_side;
  if (out_z >= deep.out_side) return;
  const uint4 columns = id.x % lanes + lanes * uint4(0u, 1u, 2u, 3u);
  // A negative position wraps round to a large one.
  const uint front = out_z * deep.stride - deep.padding, top = out_row % down.out_side * down.stride - down.padding;
  const uint4 lefts = columns * across.stride - across.padding;
  // `weight` has the shape (blocks of filters, channels, taps, FILTERS), so a thread reads its own in order.
  device const float* taps = weight + id.y * uint(channels) * deep.window * down.window * across.window * FILTERS;
  float4 sums[FILTERS];
  for (uint f = 0; f < FILTERS; ++f) sums[f] = float4(0.0f);
  for (uint channel = 0; channel < uint(channels); ++channel) {
    for (uint z = front; z != front + deep.window; ++z) {
      for (uint y = top; y != top + down.window; ++y) {
        const bool has_row = z < deep.side && y < down.side;
        const uint row = id.z * uint(x_step) + ((channel * deep.side + z) * down.side + y) * across.side;
        for (uint i = 0; i < across.window; ++i, taps += FILTERS) {
          float4 values;
          for (uint p = 0; p < 4; ++p) values[p] = has_row && lefts[p] + i < across.side ? x[row + lefts[p] + i] : 0.0f;
#pragma unroll
          for (uint f = 0; f < FILTERS; ++f) sums[f] += values * taps[f];
        }
      }
    }
  }
  const uint volume = deep.out_side * down.out_side * across.out_side, first = id.y * FILTERS;
  // If these two loops were one, the compiler would copy the stores into each activation's branch, and take seconds.
#pragma unroll
  for (uint f = 0; f < FILTERS; ++f) {
    if (first + f >= uint(filters)) break;
    const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, first + f);
    sums[f] = activate(sums[f], affine, uint(activation), slope);
  }
#pragma unroll
  for (uint f = 0; f < FILTERS; ++f) {
    if (first + f >= uint(filters)) break;
    for (uint p = 0; p < 4; ++p) {
      const uint place = (first + f) * volume + out_row * across.out_side + columns[p];
      if (columns[p] >= across.out_side) break;
      store(sums[f][p], uint(activation), residual, residual_step, out, out_step, id.z, place);
    }
  }
}
