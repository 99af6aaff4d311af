// The transforms of Winograd's F(4, 3) convolution along three axes. It needs voxels.metal, and
// epilogue.metal and winograd_lines.metal of the images.
//
// The output is cut into tiles of 4 × 4 × 4 voxels, numbered through the whole batch. A tile's 6 × 6 × 6 inputs become
// 216 values, one for each triple of the points. A launch takes `count` tiles from `first_tile` on,
// and their values have the shape (216, channels, count).
//
// A threadgroup takes kTiles tiles of one channel, with six threads for each. Each thread first transforms one plane,
// and after a barrier some lines along the depth. So no thread needs more than 36 values in its registers.

// This must match images/winograd.py.
constant constexpr uint kTiles = 16;

// Transforms the tiles of the input, which start `pad_...` voxels before those of the output. With `is_gradient`, it
// transforms the tiles of the output's gradient instead.
kernel void winograd_to_points(device const float* volumes, constant long& volumes_step, device float* points,
                               constant long& channels, constant long& depth, constant long& height,
                               constant long& width,
                               constant long& tiles_z, constant long& tiles_y, constant long& tiles_x,
                               constant long& first_tile, constant long& count, constant long& pad_z,
                               constant long& pad_y, constant long& pad_x, constant long& is_gradient,
                               uint2 group [[threadgroup_position_in_grid]],
                               uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float planes[216 * kTiles];
  const uint slot = lane % kTiles, part = lane / kTiles, channel = group.y, tile = group.x * kTiles + slot;
  const bool is_output = is_gradient != 0, is_real = tile < uint(count);
  const uint window = is_output ? 4 : 6;
  const Voxel at = voxel_at(uint(first_tile) + tile, uint(tiles_z), uint(tiles_y), uint(tiles_x));
  // A negative position wraps round to a large one.
  const uint z = 4 * at.z + part - uint(pad_z), top = 4 * at.y - uint(pad_y), left = 4 * at.x - uint(pad_x);
  const uint first = at.volume * uint(volumes_step) + (channel * uint(depth) + z) * uint(height) * uint(width);
  Line rows[6];
  for (uint y = 0; y < 6; ++y) {
    const bool has_row = is_real && part < window && z < uint(depth) && y < window && top + y < uint(height);
    Line row;
    for (uint x = 0; x < 6; ++x) {
      const bool inside = has_row && x < window && left + x < uint(width);
      row.at[x] = inside ? volumes[first + (top + y) * uint(width) + left + x] : 0.0f;
    }
    rows[y] = to_points(row, is_output);
  }
  for (uint x = 0; x < 6; ++x) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = rows[y].at[x];
    column = to_points(column, is_output);
    for (uint y = 0; y < 6; ++y) planes[(36 * part + 6 * y + x) * kTiles + slot] = column.at[y];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (!is_real) return;
  for (uint place = 6 * part; place < 6 * part + 6; ++place) {
    Line line;
    for (uint i = 0; i < 6; ++i) line.at[i] = planes[(36 * i + place) * kTiles + slot];
    line = to_points(line, is_output);
    for (uint i = 0; i < 6; ++i) {
      points[((36 * i + place) * uint(channels) + channel) * uint(count) + tile] = line.at[i];
    }
  }
}

// Transforms the products back into the output's tiles, and applies the epilogue.
kernel void winograd_to_outputs(device const float* points, device const float* scale, device const float* shift,
                                device const float* mean, device const float* variance, constant long& terms,
                                constant float& eps, constant long& activation, constant float& slope,
                                device const float* residual, constant long& residual_step, device float* out,
                                constant long& out_step,
                                constant long& channels, constant long& depth, constant long& height,
                                constant long& width, constant long& tiles_z, constant long& tiles_y,
                                constant long& tiles_x, constant long& first_tile, constant long& count,
                                uint2 group [[threadgroup_position_in_grid]],
                                uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float planes[6 * 16 * kTiles];
  const uint slot = lane % kTiles, part = lane / kTiles, channel = group.y, tile = group.x * kTiles + slot;
  const uint first = channel * uint(count) + min(tile, uint(count) - 1), step = uint(channels) * uint(count);
  Line rows[6];
  for (uint y = 0; y < 6; ++y) {
    Line row;
    for (uint x = 0; x < 6; ++x) row.at[x] = points[(36 * part + 6 * y + x) * step + first];
    rows[y] = to_outputs(row);
  }
  for (uint x = 0; x < 4; ++x) {
    Line column;
    for (uint y = 0; y < 6; ++y) column.at[y] = rows[y].at[x];
    column = to_outputs(column);
    for (uint y = 0; y < 4; ++y) planes[(16 * part + 4 * y + x) * kTiles + slot] = column.at[y];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  // Four of a tile's six threads go on, each with one column, so that neighbouring threads write neighbouring voxels.
  const uint own_slot = lane / 4, own_tile = group.x * kTiles + own_slot;
  if (own_slot >= kTiles || own_tile >= uint(count)) return;
  const Voxel at = voxel_at(uint(first_tile) + own_tile, uint(tiles_z), uint(tiles_y), uint(tiles_x));
  const uint column = 4 * at.x + lane % 4, first_plane = channel * uint(depth);
  const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, channel);
  for (uint y = 0; y < 4; ++y) {
    Line line;
    for (uint i = 0; i < 6; ++i) line.at[i] = planes[(16 * i + 4 * y + lane % 4) * kTiles + own_slot];
    line = to_outputs(line);
    const float4 values =
        activate(float4(line.at[0], line.at[1], line.at[2], line.at[3]), affine, uint(activation), slope);
    for (uint i = 0; i < 4; ++i) {
      const uint z = 4 * at.z + i, row = 4 * at.y + y;
      if (z < uint(depth) && row < uint(height) && column < uint(width)) {
        const uint place = ((first_plane + z) * uint(height) + row) * uint(width) + column;
        store(values[i], uint(activation), residual, residual_step, out, out_step, at.volume, place);
      }
    }
  }
}
