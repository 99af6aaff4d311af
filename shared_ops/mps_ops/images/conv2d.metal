// A 1 × 1 or 3 × 3 convolution and its epilogue in one launch. It needs products.metal.

// The terms of a 3 × 3 convolution: for each channel, the nine taps of the window around each of a thread's pixels.
struct Windows {
  device const float* x;
  uint4 corner;  // Where the first channel's window starts, which may be outside the image.
  uint4 inside;  // A bit for each tap that lies in the image.
  uint area, width;
};

inline Windows windows_of(Pixels own, device const float* x, uint x_step, uint height, uint width, uint out_width,
                          uint stride, uint padding) {
  Windows windows = {x, uint4(0u), uint4(0u), height * width, width};
  for (uint p = 0; p < kPixels; ++p) {
    // A negative position wraps round to a large one.
    const uint top = own.place[p] / out_width * stride - padding, left = own.place[p] % out_width * stride - padding;
    uint rows = 0, columns = 0;
    for (uint i = 0; i < 3; ++i) {
      rows |= top + i < height ? 0x7u << (3 * i) : 0u;
      columns |= left + i < width ? 0x49u << i : 0u;
    }
    windows.corner[p] = own.sample[p] * x_step + top * width + left;
    windows.inside[p] = rows & columns;
  }
  return windows;
}

inline float4 load_term(Windows input, uint term) {
  const uint tap = term % 9, offset = term / 9 * input.area + tap / 3 * input.width + tap % 3;
  float4 values;
  for (uint p = 0; p < kPixels; ++p) {
    values[p] = input.inside[p] & (1u << tap) ? float(input.x[input.corner[p] + offset]) : 0.0f;
  }
  return values;
}

// Applies the epilogue to a thread's sums, and writes them. `affines` has the scale and shift of the tile's filters.
inline void store_sums(Sums sums, Tile tile, Pixels own, threadgroup const float2* affines, uint activation,
                       float slope, device const float* residual, long residual_step, device float* out, long out_step,
                       uint filters, uint area) {
  const uint first = tile.first_filter + tile.row * kFilters;
  for (uint f = 0; f < kFilters; ++f) {
    const float2 affine = affines[tile.row * kFilters + f];
    sums.of_filter[f] = activate(sums.of_filter[f], {affine.x, affine.y}, activation, slope);
  }
  if (residual_step >= 0) {
    const uint4 from = own.sample * uint(residual_step) + own.place;
    for (uint f = 0; f < kFilters; ++f) {
      const uint plane = min(first + f, filters - 1) * area;
      for (uint p = 0; p < kPixels; ++p) sums.of_filter[f][p] += float(residual[from[p] + plane]);
    }
  }
  if (activation >= kFinalRelu) {
    for (uint f = 0; f < kFilters; ++f) sums.of_filter[f] = activate(sums.of_filter[f], {1.0f, 0.0f}, kRelu);
  }
  write_sums(sums, own, out, own.sample * uint(out_step) + own.place + first * area, area, int(filters) - int(first));
}

// A `window` of 1 comes with no stride or padding.
kernel void conv2d(device const float* x, constant long& x_step, device const float* weight,
                   device const float* scale, device const float* shift, device const float* mean,
                   device const float* variance, constant long& terms, constant float& eps, constant long& activation,
                   constant float& slope, device const float* residual, constant long& residual_step, device float* out,
                   constant long& out_step, constant long& samples, constant long& in_channels,
                   constant long& in_height, constant long& in_width, constant long& out_channels,
                   constant long& out_height, constant long& out_width, constant long& window, constant long& stride,
                   constant long& padding, constant long& rows, uint group [[threadgroup_position_in_grid]],
                   uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged_terms[kStagedTerms];
  threadgroup float4 staged_weights[kStagedWeights];
  threadgroup float2 affines[kMaxTileFilters];
  const uint filters = uint(out_channels), area = uint(out_height) * uint(out_width);
  const Tile tile = tile_of_thread(group, lane, uint(rows), filters);
  const Pixels own = pixels_of_thread(tile, uint(samples), area);
  if (lane < tile.rows * kFilters) {
    const uint filter = min(tile.first_filter + lane, filters - 1);
    const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, filter);
    affines[lane] = float2(affine.scale, affine.shift);
  }
  const Weights weights = {weight, filters, uint(in_channels) * uint(window) * uint(window), false};
  Sums sums;
  if (window == 1) {
    const Channels input = {x, own.sample * uint(x_step) + own.place, area};
    sums = multiply(input, weights, tile, staged_terms, staged_weights);
  } else {
    const Windows input =
        windows_of(own, x, uint(x_step), uint(in_height), uint(in_width), uint(out_width), uint(stride), uint(padding));
    sums = multiply(input, weights, tile, staged_terms, staged_weights);
  }
  store_sums(sums, tile, own, affines, uint(activation), slope, residual, residual_step, out, out_step, filters, area);
}
