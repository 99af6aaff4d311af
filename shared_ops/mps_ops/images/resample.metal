// Max pooling, and upsampling by two. It needs bits.metal and epilogue.metal.

// A thread takes one column of this many rows, since finding its place costs more than a pixel does. This must match
// resample.py.
constant constexpr uint kResampledRows = 8;

struct Band { uint plane, top, column; };

inline Band band_of(uint id, uint rows, uint columns) {
  const uint bands = (rows + kResampledRows - 1) / kResampledRows, number = id / columns;
  return {number / bands, number % bands * kResampledRows, id % columns};
}

// Values are compared as keys, so that NaN wins as in torch's pooling. `id.y` is the sample.
kernel void max_pool2d(device const float* x, constant long& x_step, device float* out, constant long& out_step,
                       constant long& channels, constant long& height, constant long& width, constant long& out_height,
                       constant long& out_width, constant long& window, constant long& stride, constant long& padding,
                       uint2 id [[thread_position_in_grid]]) {
  const Band at = band_of(id.x, uint(out_height), uint(out_width));
  if (at.plane >= uint(channels)) return;
  const int side = int(window), step = int(stride), rows = int(height), columns = int(width);
  const int left = int(at.column) * step - int(padding), top = int(at.top) * step - int(padding);
  device const float* plane = x + (id.y * uint(x_step) + at.plane * uint(rows * columns));
  uint best[kResampledRows];
  for (uint i = 0; i < kResampledRows; ++i) best[i] = 0;
  // A position beyond the edge moves to the edge, which is in the window too. So all loads can overlap.
  for (int down = 0; down < side; ++down) {
    for (int across = 0; across < side; ++across) {
      device const float* column = plane + clamp(left + across, 0, columns - 1);
#pragma unroll
      for (uint i = 0; i < kResampledRows; ++i) {
        best[i] = max(best[i], to_key(float(column[clamp(top + int(i) * step + down, 0, rows - 1) * columns])));
      }
    }
  }
  const uint first = id.y * uint(out_step) + (at.plane * uint(out_height) + at.top) * uint(out_width) + at.column;
#pragma unroll
  for (uint i = 0; i < kResampledRows; ++i) {
    if (at.top + i < uint(out_height)) out[first + i * uint(out_width)] = Stored(from_key(best[i]));
  }
}

// A band has rows of `x` and a column of the result. A volume counts as its slices, each of which has two `copies` in
// the result. With `is_linear` the pixels are interpolated, and otherwise repeated.
kernel void upsample(device const float* x, constant long& x_step, device float* out, constant long& out_step,
                     constant long& planes, constant long& height, constant long& width, constant long& copies,
                     constant long& is_linear, uint2 id [[thread_position_in_grid]]) {
  const uint rows = uint(height), columns = uint(width), out_width = 2 * columns;
  const Band at = band_of(id.x, rows, out_width);
  if (at.plane >= uint(planes)) return;
  const uint near = at.column / 2, far = at.column % 2 ? min(near + 1, columns - 1) : max(near, 1u) - 1;
  device const float* plane = x + (id.y * uint(x_step) + at.plane * rows * columns);
  // These are the band's rows and their two neighbours, already upsampled along the row.
  float values[kResampledRows + 2];
#pragma unroll
  for (uint i = 0; i < kResampledRows + 2; ++i) {
    device const float* row = plane + (clamp(at.top + i, 1u, rows) - 1) * columns;
    values[i] = is_linear ? 0.75f * float(row[near]) + 0.25f * float(row[far]) : float(row[near]);
  }
  for (uint copy = 0; copy < uint(copies); ++copy) {
    const uint first_row = ((at.plane * uint(copies) + copy) * rows + at.top) * 2;
    device float* column = out + (id.y * uint(out_step) + first_row * out_width + at.column);
#pragma unroll
    for (uint i = 0; i < 2 * kResampledRows; ++i) {
      const float own = values[i / 2 + 1], other = values[i / 2 + 2 * (i % 2)];
      if (at.top + i / 2 < rows) column[i * out_width] = Stored(is_linear ? 0.75f * own + 0.25f * other : own);
    }
  }
}
