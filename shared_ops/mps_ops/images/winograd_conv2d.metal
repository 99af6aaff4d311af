// The transforms of Winograd's F(4, 3) convolution along two axes. It needs epilogue.metal and winograd_lines.metal.
//
// The output is cut into tiles of 4 × 4 pixels, numbered through the whole batch. A tile's 6 × 6 inputs become 36
// values, and those of all tiles have the shape (36, channels, tiles). A thread takes one tile of one channel.

struct Patch { uint sample, top, left; };

inline Patch patch_of_tile(uint tile, uint height, uint width) {
  const uint across = (width + 3) / 4, down = (height + 3) / 4;
  return {tile / across / down, tile / across % down * 4, tile % across * 4};
}

// The layer has a padding of 1, so a tile's inputs start one pixel before its outputs.
kernel void winograd2d_to_points(device const float* x, constant long& x_step, device float* points,
                                 constant long& channels, constant long& height, constant long& width,
                                 constant long& tiles, uint id [[thread_position_in_grid]]) {
  const uint channel = id / uint(tiles), step = uint(channels) * uint(tiles);
  if (id >= step) return;
  const Patch at = patch_of_tile(id % uint(tiles), uint(height), uint(width));
  const uint plane = at.sample * uint(x_step) + channel * uint(height) * uint(width);
  Line rows[6];
  for (uint y = 0; y < 6; ++y) {
    // A negative position wraps round to a large one.
    const uint row = at.top + y - 1;
    device const float* line = x + (plane + min(row, uint(height) - 1) * uint(width) + at.left);
    Line values;
    for (uint i = 0; i < 6; ++i) {
      values.at[i] = row < uint(height) && at.left + i - 1 < uint(width) ? line[int(i) - 1] : 0.0f;
    }
    rows[y] = from_inputs(values);
  }
  for (uint i = 0; i < 6; ++i) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = rows[y].at[i];
    column = from_inputs(column);
    for (uint y = 0; y < 6; ++y) points[(6 * y + i) * step + id] = column.at[y];
  }
}

// Transforms the products back into the output's tiles, and applies the epilogue.
kernel void winograd2d_to_outputs(device const float* points, device const float* scale, device const float* shift,
                                  device const float* mean, device const float* variance, constant long& terms,
                                  constant float& eps, constant long& activation, device const float* residual,
                                  constant long& residual_step, device float* out, constant long& out_step,
                                  constant long& channels, constant long& height, constant long& width,
                                  constant long& tiles, uint id [[thread_position_in_grid]]) {
  const uint channel = id / uint(tiles), step = uint(channels) * uint(tiles);
  if (id >= step) return;
  Line columns[6];
  for (uint i = 0; i < 6; ++i) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = points[(6 * y + i) * step + id];
    columns[i] = to_outputs(column);
  }
  const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, channel);
  const Patch at = patch_of_tile(id % uint(tiles), uint(height), uint(width));
  for (uint y = 0; y < 4; ++y) {
    Line row;
    for (uint i = 0; i < 6; ++i) row.at[i] = columns[i].at[y];
    row = to_outputs(row);
    const float4 values = activate(float4(row.at[0], row.at[1], row.at[2], row.at[3]), affine, uint(activation));
    const uint place = (channel * uint(height) + at.top + y) * uint(width) + at.left;
    for (uint i = 0; i < 4; ++i) {
      if (at.top + y < uint(height) && at.left + i < uint(width)) {
        store(values[i], residual, residual_step, out, out_step, at.sample, place + i);
      }
    }
  }
}
