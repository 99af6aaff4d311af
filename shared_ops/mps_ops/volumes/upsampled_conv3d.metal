// The spatial half of a 3 × 3 × 3 convolution of an upsampled volume, whose channels were mixed before upsampling.
// It needs voxels.metal, and epilogue.metal of the images.
//
// `coarse` has the shape (volumes, 27, depth, height, width): a coarse volume for each tap of each filter. The result
// is the sum over the taps of that volume, upsampled by two and shifted by the tap, with zeros beyond its edges.
//
// Along an axis, the two outputs of coarse voxel i read the four fine positions 2 i - 1 to 2 i + 2, numbered 0 to 3.
// Output o reads position o + tap.

// Returns the weight in a fine position of the coarse voxel i - 1, i or i + 1, for `which` 0, 1 or 2.
inline float interpolation_weight(uint position, uint which, uint i, uint length) {
  if (position == 0) return i == 0 || which == 2 ? 0.0f : which == 0 ? 0.75f : 0.25f;
  if (position == 3) return i + 1 == length || which == 0 ? 0.0f : which == 2 ? 0.75f : 0.25f;
  if (which == 1) return 0.75f;
  return which == 2 * (position - 1) ? 0.25f : 0.0f;
}

// One of the seven pairs of a tap and a coarse neighbour that reach a voxel's two outputs along an axis.
struct Term {
  uint tap, source;
  float2 weights;
};

inline Term term_at(uint number, uint i, uint length) {
  const uint tap = (number + 1) / 3, which = number - 2 * tap;
  const float2 weights(interpolation_weight(tap, which, i, length), interpolation_weight(tap + 1, which, i, length));
  return {tap, min(max(i + which, 1u) - 1, length - 1), weights};
}

// Each thread writes the 8 outputs of one coarse voxel. It adds `skip_term`, which has the result's shape and may be
// `out` itself, unless `skip_step` is negative. Then it applies the epilogue, which has no shortcut.
kernel void upsampled_conv3d(device const float* coarse, device const float* scale, device const float* shift,
                             device const float* mean, device const float* variance, constant long& terms,
                             constant float& eps, constant long& activation, constant float& slope,
                             device const float* skip_term, constant long& skip_step, device float* out,
                             constant long& out_step, constant long& count, constant long& channels,
                             constant long& depth, constant long& height, constant long& width,
                             uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint planes = uint(depth), rows = uint(height), columns = uint(width), size = planes * rows * columns;
  const Voxel at = voxel_at(id, planes, rows, columns);
  Term across[7];
  for (uint k = 0; k < 7; ++k) across[k] = term_at(k, at.x, columns);
  float2 sums[2][2];
  sums[0][0] = sums[0][1] = sums[1][0] = sums[1][1] = float2(0.0f);
  for (uint i = 0; i < 7; ++i) {
    const Term z = term_at(i, at.z, planes);
    float2 upper = float2(0.0f), lower = float2(0.0f);
    for (uint j = 0; j < 7; ++j) {
      const Term y = term_at(j, at.y, rows);
      const uint row = (27 * at.volume + 9 * z.tap + 3 * y.tap) * size + (z.source * rows + y.source) * columns;
      float2 pair = float2(0.0f);
      for (uint k = 0; k < 7; ++k) pair += across[k].weights * coarse[row + across[k].tap * size + across[k].source];
      upper += pair * y.weights.x;
      lower += pair * y.weights.y;
    }
    for (uint plane = 0; plane < 2; ++plane) {
      sums[plane][0] += upper * z.weights[plane];
      sums[plane][1] += lower * z.weights[plane];
    }
  }
  const uint sample = at.volume / uint(channels), channel = at.volume % uint(channels);
  const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, channel);
  const uint corner = (((channel * planes + at.z) * 2 * rows + at.y) * 2 * columns + at.x) * 2;
  for (uint z = 0; z < 2; ++z) {
    const uint4 places = corner + 4 * rows * columns * z + uint4(0u, 1u, 2 * columns, 2 * columns + 1);
    float4 values = float4(sums[z][0].x, sums[z][0].y, sums[z][1].x, sums[z][1].y);
    for (uint i = 0; i < 4; ++i) values[i] += skip_step >= 0 ? skip_term[sample * uint(skip_step) + places[i]] : 0.0f;
    values = activate(values, affine, uint(activation), slope);
    for (uint i = 0; i < 4; ++i) out[sample * uint(out_step) + places[i]] = values[i];
  }
}
