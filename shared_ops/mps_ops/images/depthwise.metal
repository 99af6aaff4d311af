// A depthwise convolution and its epilogue in one pass. It needs epilogue.metal.

// A thread takes four pixels of one row, which share their weights.
kernel void depthwise_conv2d(device const float* x, constant long& x_step, device const float* weight,
                             device const float* scale, device const float* shift, device const float* mean,
                             device const float* variance, constant long& terms, constant float& eps,
                             constant long& activation, constant float& slope, device const float* residual,
                             constant long& residual_step, device float* out, constant long& out_step,
                             constant long& channels, constant long& height, constant long& width,
                             constant long& out_height, constant long& out_width, constant long& window,
                             constant long& stride, constant long& padding, uint2 id [[thread_position_in_grid]]) {
  const uint lanes = (uint(out_width) + 3) / 4, out_row = id.x / lanes, channel = out_row / uint(out_height);
  if (channel >= uint(channels)) return;
  // The pixels lie `lanes` apart, so that neighbouring threads touch neighbouring memory.
  const uint4 columns = id.x % lanes + lanes * uint4(0u, 1u, 2u, 3u);
  // A negative position wraps round to a large one.
  const uint top = out_row % uint(out_height) * uint(stride) - uint(padding), side = uint(window);
  const uint4 lefts = columns * uint(stride) - uint(padding);
  device const float* plane = x + (id.y * uint(x_step) + channel * uint(height) * uint(width));
  float4 sums = float4(0.0f);
  for (uint down = 0; down < side; ++down) {
    if (top + down >= uint(height)) continue;
    device const float* row = plane + (top + down) * uint(width);
    for (uint across = 0; across < side; ++across) {
      const float tap = float(weight[(channel * side + down) * side + across]);
      for (uint p = 0; p < 4; ++p) {
        sums[p] = fma(lefts[p] + across < uint(width) ? float(row[lefts[p] + across]) : 0.0f, tap, sums[p]);
      }
    }
  }
  sums = activate(sums, fold(scale, shift, mean, variance, uint(terms), eps, channel), uint(activation), slope);
  for (uint p = 0; p < 4; ++p) {
    if (columns[p] >= uint(out_width)) break;
    const uint place = out_row * uint(out_width) + columns[p];
    store(sums[p], uint(activation), residual, residual_step, out, out_step, id.y, place);
  }
}
