// The negative binomial log-probability and its gradients. Needs negative_binomial_terms.metal.
//
// Operands are matrices in which either axis may be broadcast, and come with a step for each axis.
// A thread takes `span` rows of one column, loading kAhead of them before it computes any.

constant constexpr int kAhead = 4;

// The launcher keeps tensors below 2^31 elements, so offsets fit in 32 bits.
inline float element(device const float* matrix, uint row, long row_step, uint column, long column_step) {
  return matrix[row * uint(row_step) + column * uint(column_step)];
}

kernel void negative_binomial_forward(
    device const float* counts, constant long& counts_row, constant long& counts_column,
    device const float* mean, constant long& mean_row, constant long& mean_column,
    device const float* dispersion, constant long& dispersion_row, constant long& dispersion_column,
    device float* out, constant long& rows, constant long& columns, constant long& span,
    uint id [[thread_position_in_grid]]) {
  const uint width = uint(columns), column = id % width, first = id / width * uint(span);
  if (first >= uint(rows)) return;
  const uint last = min(first + uint(span), uint(rows)) - 1;
  Dispersion a = for_value(element(dispersion, first, dispersion_row, column, dispersion_column));

  for (uint start = first; start <= last; start += kAhead) {
    float x[kAhead], m[kAhead];
    for (int i = 0; i < kAhead; ++i) {
      const uint row = min(start + i, last);
      x[i] = element(counts, row, counts_row, column, counts_column);
      m[i] = element(mean, row, mean_row, column, mean_column);
    }
    for (int i = 0; i < kAhead; ++i) {
      const uint row = start + i;
      if (row > last) break;
      if (dispersion_row != 0) a = for_value(element(dispersion, row, dispersion_row, column, dispersion_column));
      out[row * width + column] = log_prob(x[i], m[i], a);
    }
  }
}

// If all rows share their dispersion, grad_dispersion gets one row of sums for every `span` rows.
kernel void negative_binomial_backward(
    device const float* counts, constant long& counts_row, constant long& counts_column,
    device const float* mean, constant long& mean_row, constant long& mean_column,
    device const float* dispersion, constant long& dispersion_row, constant long& dispersion_column,
    device const float* grad, constant long& grad_row, constant long& grad_column,
    device float* grad_mean, device float* grad_dispersion,
    constant long& rows, constant long& columns, constant long& span,
    uint id [[thread_position_in_grid]]) {
  const uint width = uint(columns), column = id % width, first = id / width * uint(span);
  if (first >= uint(rows)) return;
  const uint last = min(first + uint(span), uint(rows)) - 1;
  Dispersion a = for_gradients(element(dispersion, first, dispersion_row, column, dispersion_column));

  float sum = 0.0f;
  for (uint start = first; start <= last; start += kAhead) {
    float x[kAhead], m[kAhead], g[kAhead];
    for (int i = 0; i < kAhead; ++i) {
      const uint row = min(start + i, last);
      x[i] = element(counts, row, counts_row, column, counts_column);
      m[i] = element(mean, row, mean_row, column, mean_column);
      g[i] = element(grad, row, grad_row, column, grad_column);
    }
    for (int i = 0; i < kAhead; ++i) {
      const uint row = start + i;
      if (row > last) break;
      if (dispersion_row != 0) a = for_gradients(element(dispersion, row, dispersion_row, column, dispersion_column));
      const float2 by = gradients(x[i], m[i], a);
      grad_mean[row * width + column] = g[i] * by.x;
      if (dispersion_row != 0) grad_dispersion[row * width + column] = g[i] * by.y;
      sum += g[i] * by.y;
    }
  }
  if (dispersion_row == 0) grad_dispersion[id] = sum;
}
