// A BatchNorm and a ReLU, and then the maximum over each group of consecutive rows. It follows edge_norms.metal.
//
//   x, grad_x      (rows, columns)    the norm's input
//   starts         (groups + 1)       the first row of each group, which has at least one, and then of the padding
//   coefficients   (4, columns)       the norm's mean, scale, shift and inverse_std
//   out            (groups, columns)  the maxima
//   winners        (groups, columns)  the first row of the group that has the maximum
//   standardised   (groups, columns)  (x - mean) × inverse_std in that row
//
// A thread takes four neighbouring columns of one group, so `fours` is a quarter of the columns.

// A thread loads this many rows before it uses any, so that the loads can overlap.
constant constexpr uint kBurst = 4;
// The rows of padding that one thread zeroes.
constant constexpr uint kPaddingRows = 32;

kernel void group_max(device const float4* x, device const int* starts, device const float4* coefficients,
                      device float4* out, device uint4* winners, device float4* standardised, constant long& groups,
                      constant long& fours, uint id [[thread_position_in_grid]]) {
  const uint width = uint(fours), four = id % width, group = id / width;
  if (group >= uint(groups)) return;
  const uint first = uint(starts[group]), last = uint(starts[group + 1]) - 1;
  const Norms norms = read_norms(coefficients, four, width, true);
  // The ReLU makes 0 the least maximum, and a maximum of 0 passes no gradient to its winner.
  float4 best = float4(0.0f), best_centred = float4(0.0f);
  uint4 winner = uint4(0u);
  for (uint row = first; row <= last; row += kBurst) {
    float4 values[kBurst];
    for (uint i = 0; i < kBurst; ++i) values[i] = x[min(row + i, last) * width + four];
    for (uint i = 0; i < kBurst; ++i) {
      const float4 centred = values[i] - norms.mean;
      for (uint j = 0; j < 4; ++j) {
        const float value = normalise(norms, centred, j);
        if (value > best[j] || isnan(value)) {
          best[j] = value;
          best_centred[j] = centred[j];
          winner[j] = min(row + i, last);
        }
      }
    }
  }
  out[id] = best;
  winners[id] = winner;
  standardised[id] = best_centred * norms.inverse_std;
}

// `grad`, of shape (groups, columns), has passed the ReLU. `sums`, of shape (2, columns), has the gradients of the
// norm's bias and weight. `row_share` is a row's share in the batch's statistics, or 0 if the running ones were used.
// The threads beyond the last group zero the padding.
kernel void group_max_backward(device const float4* x, device const int* starts, device const float4* coefficients,
                               device const float4* grad, device const uint4* winners, device const float4* sums,
                               device float4* grad_x, constant float& row_share, constant long& rows,
                               constant long& groups, constant long& fours, uint id [[thread_position_in_grid]]) {
  const uint width = uint(fours), four = id % width, group = id / width;
  if (group >= uint(groups)) {
    const uint begin = uint(starts[groups]) + (group - uint(groups)) * kPaddingRows;
    const uint end = min(begin + kPaddingRows, uint(rows));
    for (uint row = begin; row < end; ++row) grad_x[row * width + four] = float4(0.0f);
    return;
  }
  const uint first = uint(starts[group]), stop = uint(starts[group + 1]);
  const Norms norms = read_norms(coefficients, four, width, true);
  float4 offset = float4(0.0f), slope = float4(0.0f);
  if (row_share != 0.0f) {
    offset = float4(sums[four]) * row_share;
    slope = float4(sums[width + four]) * row_share * norms.inverse_std;
  }
  const float4 of_winner = grad[id];
  const uint4 winner = winners[id];
  for (uint row = first; row < stop; row += kBurst) {
    float4 values[kBurst];
    for (uint i = 0; i < kBurst; ++i) values[i] = x[min(row + i, stop - 1) * width + four];
    for (uint i = 0; i < kBurst; ++i) {
      float4 own;
      for (uint j = 0; j < 4; ++j) own[j] = winner[j] == row + i ? of_winner[j] : 0.0f;
      const float4 result = norms.scale * (own - offset - (values[i] - norms.mean) * slope);
      if (row + i < stop) grad_x[(row + i) * width + four] = result;
    }
  }
}
