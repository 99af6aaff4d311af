// A depthwise 3 × 3 convolution and a pointwise one, each with its epilogue, in one launch. It needs conv2d.metal.
//
// The depthwise layer's results are the terms of the pointwise one. They are computed as they are needed, and never
// reach the device's memory.

constant constexpr uint kMaxChannels = 256;

struct Depthwise {
  Windows windows;
  device const float* weight;
  threadgroup const float2* affines;
  uint activation;
  float slope;
};

// Adds the products of three taps with a row of a window. The lowest bits of `inside` say which lie in the image.
inline float add_row(float sum, device const float* row, uint inside, float3 taps) {
  for (int i = 0; i < 3; ++i) sum = fma(inside & (1u << i) ? float(row[i]) : 0.0f, taps[i], sum);
  return sum;
}

inline float4 load_term(Depthwise input, uint channel) {
  const Windows windows = input.windows;
  float4 sums = float4(0.0f);
  for (uint down = 0; down < 3; ++down) {
    device const float* weights = input.weight + (9 * channel + 3 * down);
    const float3 taps = float3(float(weights[0]), float(weights[1]), float(weights[2]));
    // The first windows of the batch start before its first element.
    const int4 rows = int4(windows.corner + (channel * windows.area + down * windows.width));
    for (uint p = 0; p < kPixels; ++p) {
      sums[p] = add_row(sums[p], windows.x + rows[p], windows.inside[p] >> (3 * down), taps);
    }
  }
  const float2 affine = input.affines[channel];
  return activate(sums, {affine.x, affine.y}, input.activation, input.slope);
}

kernel void separable_conv2d(
    device const float* x, constant long& x_step, device const float* depth_weight, device const float* depth_scale,
    device const float* depth_shift, device const float* depth_mean, device const float* depth_variance,
    constant long& depth_terms, constant float& depth_eps, constant long& depth_activation,
    constant float& depth_slope, device const float* weight, device const float* scale, device const float* shift,
    device const float* mean, device const float* variance, constant long& terms, constant float& eps,
    constant long& activation, constant float& slope, device const float* residual,
    constant long& residual_step, device float* out, constant long& out_step, constant long& samples,
    constant long& in_channels, constant long& in_height, constant long& in_width, constant long& out_channels,
    constant long& stride, constant long& rows, uint group [[threadgroup_position_in_grid]],
    uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged_terms[kStagedTerms];
  threadgroup float4 staged_weights[kStagedWeights];
  threadgroup float2 depth_affines[kMaxChannels];
  threadgroup float2 affines[kMaxTileFilters];
  const uint channels = uint(in_channels), height = uint(in_height), width = uint(in_width), step = uint(stride);
  const uint filters = uint(out_channels), out_width = (width - 1) / step + 1;
  const uint area = ((height - 1) / step + 1) * out_width;
  const Tile tile = tile_of_thread(group, lane, uint(rows), filters);
  for (uint channel = lane; channel < channels; channel += kProductThreads) {
    const Affine affine =
        fold(depth_scale, depth_shift, depth_mean, depth_variance, uint(depth_terms), depth_eps, channel);
    depth_affines[channel] = float2(affine.scale, affine.shift);
  }
  if (lane < tile.rows * kFilters) {
    const uint filter = min(tile.first_filter + lane, filters - 1);
    const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, filter);
    affines[lane] = float2(affine.scale, affine.shift);
  }
  const Pixels own = pixels_of_thread(tile, uint(samples), area);
  const Windows windows = windows_of(own, x, uint(x_step), height, width, out_width, step, 1);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const Depthwise input = {windows, depth_weight, depth_affines, uint(depth_activation), depth_slope};
  const Sums sums = multiply(input, {weight, filters, channels, false}, tile, staged_terms, staged_weights);
  store_sums(sums, tile, own, affines, uint(activation), slope, residual, residual_step, out, out_step, filters, area);
}
