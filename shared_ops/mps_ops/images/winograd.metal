// The transforms of Winograd's F(4, 3) convolution along two axes. It needs epilogue.metal and winograd_lines.metal.
//
// The output is cut into tiles of 4 × 4 pixels, numbered through the whole batch. A tile's 6 × 6 inputs become 36
// values. A launch takes `count` tiles from `first_tile` on, and their values have the shape (36, channels, count).
// A thread takes one tile of one channel.

struct Patch { uint sample, top, left; };

inline Patch patch_of_tile(uint tile, uint down, uint across) {
  return {tile / across / down, tile / across % down * 4, tile % across * 4};
}

// Transforms the tiles of the input, which start `pad_...` pixels before those of the output. With `is_gradient`, it
// transforms the tiles of the output's gradient instead.
kernel void winograd_to_points(device const float* x, constant long& x_step, device float* points,
                               constant long& channels, constant long& height, constant long& width,
                               constant long& tiles_y, constant long& tiles_x, constant long& first_tile,
                               constant long& count, constant long& pad_y, constant long& pad_x,
                               constant long& is_gradient, uint id [[thread_position_in_grid]]) {
  const uint channel = id / uint(count), step = uint(channels) * uint(count);
  if (id >= step) return;
  const bool is_output = is_gradient != 0;
  const Patch at = patch_of_tile(uint(first_tile) + id % uint(count), uint(tiles_y), uint(tiles_x));
  const uint plane = at.sample * uint(x_step) + channel * uint(height) * uint(width);
  // A negative position wraps round to a large one. A gradient's transform ignores the last two of the six values.
  const uint top = at.top - uint(pad_y), left = at.left - uint(pad_x);
  Line rows[6];
  for (uint y = 0; y < 6; ++y) {
    device const float* line = x + (plane + min(top + y, uint(height) - 1) * uint(width)) + int(left);
    Line values;
    for (uint i = 0; i < 6; ++i) values.at[i] = top + y < uint(height) && left + i < uint(width) ? line[i] : 0.0f;
    rows[y] = to_points(values, is_output);
  }
  for (uint i = 0; i < 6; ++i) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = rows[y].at[i];
    column = to_points(column, is_output);
    for (uint y = 0; y < 6; ++y) points[(6 * y + i) * step + id] = column.at[y];
  }
}

// Transforms the products back into the output's tiles, and applies the epilogue.
kernel void winograd_to_outputs(device const float* points, device const float* scale, device const float* shift,
                                device const float* mean, device const float* variance, constant long& terms,
                                constant float& eps, constant long& activation, constant float& slope,
                                device const float* residual, constant long& residual_step, device float* out,
                                constant long& out_step, constant long& channels, constant long& height,
                                constant long& width, constant long& tiles_y, constant long& tiles_x,
                                constant long& first_tile, constant long& count, uint id [[thread_position_in_grid]]) {
  const uint channel = id / uint(count), step = uint(channels) * uint(count);
  if (id >= step) return;
  Line columns[6];
  for (uint i = 0; i < 6; ++i) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = points[(6 * y + i) * step + id];
    columns[i] = to_outputs(column);
  }
  const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, channel);
  const Patch at = patch_of_tile(uint(first_tile) + id % uint(count), uint(tiles_y), uint(tiles_x));
  for (uint y = 0; y < 4; ++y) {
    Line row;
    for (uint i = 0; i < 6; ++i) row.at[i] = columns[i].at[y];
    row = to_outputs(row);
    const float4 values = activate(float4(row.at[0], row.at[1], row.at[2], row.at[3]), affine, uint(activation), slope);
    const uint place = (channel * uint(height) + at.top + y) * uint(width) + at.left;
    for (uint i = 0; i < 4; ++i) {
      if (at.top + y < uint(height) && at.left + i < uint(width)) {
        store(values[i], uint(activation), residual, residual_step, out, out_step, at.sample, place + i);
      }
    }
  }
}
