// The maxima of three nested windows around each pixel, from one pass over the largest.
// It needs bits.metal and epilogue.metal. Values are compared as keys, so that NaN wins as in torch's pooling.

// A thread takes this many pixels below one another, so that each row's maxima serve several of them.
constant constexpr uint kPoolRows = 8;

// `out` has three times the channels of `x`, from the smallest window on. Each window extends its `..._reach` from the
// centre.
kernel void pyramid_pool(device const float* x, constant long& x_step, device float* out, constant long& out_step,
                         constant long& samples, constant long& channels, constant long& height, constant long& width,
                         constant long& inner_reach, constant long& middle_reach, constant long& outer_reach,
                         uint id [[thread_position_in_grid]]) {
  const uint area = uint(height) * uint(width), bands = (uint(height) + kPoolRows - 1) / kPoolRows;
  const uint plane = id / uint(width) / bands, sample = plane / uint(channels), start = plane % uint(channels) * area;
  if (sample >= uint(samples)) return;
  const int column = int(id % uint(width)), top = int(id / uint(width) % bands * kPoolRows);
  const int reach[3] = {int(inner_reach), int(middle_reach), int(outer_reach)};
  uint best[3][kPoolRows];
  for (uint i = 0; i < 3 * kPoolRows; ++i) best[i / kPoolRows][i % kPoolRows] = 0;

  for (int row = max(top - reach[2], 0); row < min(top + int(kPoolRows) + reach[2], int(height)); ++row) {
    device const float* line = x + (sample * uint(x_step) + start + uint(row) * uint(width));
    uint in_row = to_key(float(line[column]));
    int offset = 1;
    for (uint window = 0; window < 3; ++window) {
      for (; offset <= reach[window]; ++offset) {
        const float left = float(line[max(column - offset, 0)]);
        const float right = float(line[min(column + offset, int(width) - 1)]);
        in_row = max(in_row, max(to_key(left), to_key(right)));
      }
      for (uint i = 0; i < kPoolRows; ++i) {
        if (abs(top + int(i) - row) <= reach[window]) best[window][i] = max(best[window][i], in_row);
      }
    }
  }
  const uint first = sample * uint(out_step) + start + uint(top) * uint(width) + uint(column);
  for (uint window = 0; window < 3; ++window) {
    for (uint i = 0; i < kPoolRows; ++i) {
      const uint place = first + window * uint(channels) * area + i * uint(width);
      if (uint(top) + i < uint(height)) out[place] = Stored(from_key(best[window][i]));
    }
  }
}
