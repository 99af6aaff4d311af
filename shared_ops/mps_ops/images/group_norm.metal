// GroupNorm and InstanceNorm for inference, with the activation and the shortcut that follow. It needs epilogue.metal.
//
// A group's `length` elements are contiguous. Its statistics come from those of chunks, in which the squares are taken
// about the chunk's own mean, so that a large mean costs no precision. A SIMD group takes a chunk, and later a group.

// This must match group_norm.py.
constant constexpr uint kChunk = 1024;

// Writes each chunk's mean and its sum of squared deviations. `id.y` is the sample.
kernel void group_norm_chunks(device const float* x, constant long& x_step, device float* partials,
                              constant long& groups, constant long& length, constant long& chunks,
                              uint2 id [[thread_position_in_grid]]) {
  const uint number = id.x / 32, lane = id.x % 32, group = number / uint(chunks), first = number % uint(chunks) * kChunk;
  if (group >= uint(groups)) return;
  const uint count = min(kChunk, uint(length) - first);
  device const float* chunk = x + (id.y * uint(x_step) + group * uint(length) + first);
  float values[kChunk / 32], sum = 0.0f, squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < kChunk / 32; ++i) {
    values[i] = 32 * i + lane < count ? chunk[32 * i + lane] : 0.0f;
    sum += values[i];
  }
  const float mean = simd_sum(sum) / float(count);
#pragma unroll
  for (uint i = 0; i < kChunk / 32; ++i) {
    const float deviation = 32 * i + lane < count ? values[i] - mean : 0.0f;
    squares = fma(deviation, deviation, squares);
  }
  squares = simd_sum(squares);
  if (lane < 2) partials[2 * (id.y * uint(groups) * uint(chunks) + number) + lane] = lane ? squares : mean;
}

// Writes each group's mean, and one over its standard deviation.
kernel void group_norm_statistics(device const float* partials, device float* statistics, constant long& count,
                                  constant long& length, constant long& chunks, constant float& eps,
                                  uint id [[thread_position_in_grid]]) {
  const uint group = id / 32, lane = id % 32;
  if (group >= uint(count)) return;
  device const float* own = partials + 2 * group * uint(chunks);
  // The means are summed about the first one, for the same reason.
  float sum = 0.0f, squares = 0.0f;
  for (uint i = lane; i < uint(chunks); i += 32) {
    sum += (own[2 * i] - own[0]) * float(min(kChunk, uint(length) - i * kChunk));
  }
  const float mean = own[0] + simd_sum(sum) / float(length);
  for (uint i = lane; i < uint(chunks); i += 32) {
    const float deviation = own[2 * i] - mean;
    squares += own[2 * i + 1] + deviation * deviation * float(min(kChunk, uint(length) - i * kChunk));
  }
  const float inverse = precise::rsqrt(simd_sum(squares) / float(length) + eps);
  if (lane < 2) statistics[2 * group + lane] = lane ? inverse : mean;
}

// `slopes` has `slope_count` slopes of a PReLU: none, one, or one for each channel.
kernel void group_norm(device const float* x, constant long& x_step, device const float* statistics,
                       device const float* scale, constant long& has_scale, device const float* shift,
                       constant long& has_shift, device const float* slopes, constant long& slope_count,
                       constant long& activation, constant float& slope, device const float* residual,
                       constant long& residual_step, device float* out, constant long& out_step, constant long& samples,
                       constant long& channels, constant long& group_channels, constant long& area,
                       constant long& lanes, uint id [[thread_position_in_grid]]) {
  const uint plane = id / uint(lanes), sample = plane / uint(channels), channel = plane % uint(channels);
  if (sample >= uint(samples)) return;
  device const float* own = statistics + 2 * (plane / uint(group_channels));
  const Affine affine = {own[1] * (has_scale ? scale[channel] : 1.0f), has_shift ? shift[channel] : 0.0f};
  const float own_slope = slope_count ? slopes[channel % uint(slope_count)] : slope;
  const Stripe stripe = {sample, channel * uint(area), uint(area), id % uint(lanes), uint(lanes)};
  finish(x, x_step, stripe, own[0], affine, uint(activation), own_slope, residual, residual_step, out, out_step);
}
