// An edge list padded to a fixed length, and BatchNorm with ReLU over its real rows. It follows rows.metal and
// edge_norms.metal. The kernels over rows take four neighbouring columns as one vector, and `fours` counts those.
// The padding makes every strip a whole number of chunks.
//
// The classes PaddedEdges and BatchNormState describe the arguments of the same names. The others are:
//
//   x, grad       (rows, columns)       a row for each padded edge
//   coefficients  (4, columns)          the rows mean, scale, shift and inverse_std
//   strip_sums    (strips, 2, columns)  two sums for each thread, which the host adds up over the strips

// Writes one padded edge in each thread: first the given edges, of shape (2, num_given), then `self_loops` new
// self-loops, then padding. If there are new self-loops, the given ones become padding. The host zeroes both scalars.
kernel void pad_edges(device const long* edges, device int* source, device int* target, device int* segments,
                      device atomic_float* num_replaced, device atomic_float* nan_if_out_of_range,
                      constant long& num_given, constant long& self_loops, constant long& num_sources,
                      constant long& num_targets, constant long& length, uint id [[thread_position_in_grid]]) {
  if (id >= uint(length)) return;
  const bool given = id < uint(num_given), listed = id < uint(num_given + self_loops);
  const long from = given ? edges[id] : long(id) - num_given;
  const long to = given ? edges[uint(num_given) + id] : from;
  const bool in_range = listed && from >= 0 && from < num_sources && to >= 0 && to < num_targets;
  const bool replaced = given && self_loops && from == to;
  if (replaced) atomic_fetch_add_explicit(num_replaced, 1.0f, memory_order_relaxed);
  if (listed && !in_range) atomic_store_explicit(nan_if_out_of_range, NAN, memory_order_relaxed);
  // Padding gets valid ends that are spread over all nodes, because atomic additions to one row would be very slow
  // in the backward pass of a gather.
  source[id] = in_range ? int(from) : int(id % uint(num_sources));
  target[id] = in_range ? int(to) : int(id % uint(num_targets));
  segments[id] = in_range && !replaced ? int(to) : -1;
}

// Stores a thread's two sums in `strip_sums`.
inline void store_sums(device float4* strip_sums, uint id, Strip strip, float4 first, float4 second) {
  const uint place = 2 * id - strip.column;  // id is strip_number * width + column
  strip_sums[place] = first;
  strip_sums[place + strip.width] = second;
}

// Sums x - pivot and its square over each strip's real rows. The pivot is the matrix's first row. It is near the mean,
// which keeps the variance from being a small difference of large numbers.
kernel void column_moments(device const float4* x, device const int* segments, device float4* strip_sums,
                           constant long& rows, constant long& fours, constant long& strip_rows,
                           uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, fours, strip_rows);
  if (strip.first == strip.stop) return;
  const float4 pivot = x[strip.column];
  float4 sum = float4(0.0f), squares = float4(0.0f);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Vectors value = load_vectors(x, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      const float4 centred = segment.at[i] >= 0 ? value.at[i] - pivot : float4(0.0f);
      sum += centred;
      squares += centred * centred;
    }
  }
  store_sums(strip_sums, id, strip, sum, squares);
}

// Writes one column's coefficients in each thread, and updates its running statistics unless `momentum` is 0.
// `moments`, of shape (2, columns), has the totals of column_moments. A negative momentum means 1 / num_batches.
kernel void norm_coefficients(
    device const float* x, device const float* moments, device const float* num_replaced,
    device const float* norm_weight, device const float* norm_bias, device const long* num_batches,
    device float* running_mean, device float* running_var, device float* coefficients, constant long& num_listed,
    constant long& use_batch_stats, constant long& columns, constant float& momentum, constant float& eps,
    uint column [[thread_position_in_grid]]) {
  const uint width = uint(columns);
  if (column >= width) return;
  const float rows = float(num_listed) - num_replaced[0];
  const float from_pivot = use_batch_stats ? moments[column] / rows : 0.0f;
  const float mean = use_batch_stats ? x[column] + from_pivot : running_mean[column];
  const float variance =
      use_batch_stats ? max(moments[width + column] / rows - from_pivot * from_pivot, 0.0f) : running_var[column];
  if (momentum != 0.0f) {
    const float share = momentum < 0.0f ? 1.0f / float(num_batches[0]) : momentum;
    running_mean[column] += share * (mean - running_mean[column]);
    running_var[column] += share * (variance * (rows / (rows - 1.0f)) - running_var[column]);
  }
  const float inverse_std = 1.0f / precise::sqrt(variance + eps);
  coefficients[column] = mean;
  coefficients[width + column] = inverse_std * norm_weight[column];
  coefficients[2 * width + column] = norm_bias[column];
  coefficients[3 * width + column] = inverse_std;
}

// Normalises x, applies the ReLU if there is one, and writes 0 in the padding rows.
kernel void norm_relu(device const float4* x, device const int* segments, device const float4* coefficients,
                      device float4* out, constant long& relu, constant long& rows, constant long& fours,
                      constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, fours, strip_rows);
  const Norms norms = read_norms(coefficients, strip.column, strip.width, relu != 0);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Vectors value = load_vectors(x, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      const float4 centred = value.at[i] - norms.mean;
      float4 result;
      for (uint j = 0; j < 4; ++j) {
        result[j] = segment.at[i] >= 0 && passes(norms, centred, j) ? normalise(norms, centred, j) : 0.0f;
      }
      out[(row + i) * strip.width + strip.column] = result;
    }
  }
}

// Sums over each strip the gradient that passes the ReLU, and that gradient times the standardised x. Their totals are
// the gradients of the norm's bias and weight.
kernel void norm_relu_sums(device const float4* x, device const float4* grad, device const int* segments,
                           device const float4* coefficients, device float4* strip_sums, constant long& relu,
                           constant long& rows, constant long& fours, constant long& strip_rows,
                           uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, fours, strip_rows);
  if (strip.first == strip.stop) return;
  const Norms norms = read_norms(coefficients, strip.column, strip.width, relu != 0);
  float4 sum = float4(0.0f), products = float4(0.0f);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Vectors value = load_vectors(x, strip, row), grad_out = load_vectors(grad, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      const float4 centred = value.at[i] - norms.mean;
      for (uint j = 0; j < 4; ++j) {
        if (segment.at[i] >= 0 && passes(norms, centred, j)) {
          sum[j] += grad_out.at[i][j];
          products[j] += grad_out.at[i][j] * centred[j];
        }
      }
    }
  }
  store_sums(strip_sums, id, strip, sum, products * norms.inverse_std);
}

// Writes the gradient of x into `grad_x`, which may be `grad` itself. `sums`, of shape (2, columns), has the totals of
// norm_relu_sums.
kernel void norm_relu_backward(device const float4* x, device const float4* grad, device const int* segments,
                               device const float4* coefficients, device const float4* sums,
                               device const float* num_replaced, device float4* grad_x, constant long& num_listed,
                               constant long& use_batch_stats, constant long& relu, constant long& rows,
                               constant long& fours, constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, fours, strip_rows);
  const Norms norms = read_norms(coefficients, strip.column, strip.width, relu != 0);
  // With the batch's own statistics, each row also acts through the mean (`offset`) and the variance (`slope`).
  const float row_share = use_batch_stats ? 1.0f / (float(num_listed) - num_replaced[0]) : 0.0f;
  const float4 offset = float4(sums[strip.column]) * row_share;
  const float4 slope = float4(sums[strip.width + strip.column]) * row_share * norms.inverse_std;
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Vectors value = load_vectors(x, strip, row), grad_out = load_vectors(grad, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      const float4 centred = value.at[i] - norms.mean;
      const float4 result = norms.scale * (through_relu(norms, centred, grad_out.at[i]) - offset - centred * slope);
      grad_x[(row + i) * strip.width + strip.column] = segment.at[i] >= 0 ? result : float4(0.0f);
    }
  }
}
