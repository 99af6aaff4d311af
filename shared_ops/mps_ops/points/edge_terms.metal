// Each edge's sum of a term of its source, a term of its target and a linear map of its offset, and the gradients.
// It follows rows.metal. edge_terms.py describes the arguments. A `has_...` of 0, or no `dims`, leaves a term out.

constant constexpr uint kMaxDims = 3;

// `columns` is a multiple of 4, and a thread takes four neighbouring columns of a strip of rows as one vector.
kernel void edge_terms(device const int* source, device const int* target, device const float4* source_terms,
                       device const float4* target_terms, device const float* offsets, device const float* weight,
                       device const float* shift, device float4* out, constant long& has_source,
                       constant long& has_target, constant long& dims, constant long& has_shift, constant long& rows,
                       constant long& columns, constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns / 4, strip_rows);
  float4 constant_term, slopes[kMaxDims];
  for (uint j = 0; j < 4; ++j) {
    const uint column = 4 * strip.column + j;
    constant_term[j] = has_shift ? shift[column] : 0.0f;
    for (uint d = 0; d < kMaxDims; ++d) slopes[d][j] = d < uint(dims) ? weight[column * uint(dims) + d] : 0.0f;
  }
  // The rows are padded to whole chunks.
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    float4 sums[kChunk];
    for (uint i = 0; i < kChunk; ++i) {
      sums[i] = constant_term;
      if (has_source) sums[i] += float4(source_terms[uint(source[row + i]) * strip.width + strip.column]);
      if (has_target) sums[i] += float4(target_terms[uint(target[row + i]) * strip.width + strip.column]);
      for (uint d = 0; d < kMaxDims; ++d) {
        if (d < uint(dims)) sums[i] += slopes[d] * offsets[(row + i) * uint(dims) + d];
      }
    }
    for (uint i = 0; i < kChunk; ++i) out[(row + i) * strip.width + strip.column] = sums[i];
  }
}

// Adds to a thread's four columns, which lie a quarter of a row apart, in a row of a matrix. A negative row is skipped.
inline void add_to(device atomic_float* matrix, int row, Strip strip, float4 values) {
  if (row < 0) return;
  for (uint j = 0; j < 4; ++j) {
    const uint place = (4 * uint(row) + j) * strip.width + strip.column;
    atomic_fetch_add_explicit(matrix + place, values[j], memory_order_relaxed);
  }
}

// Adds each real row of `grad` to the gradients of its two ends, which the host zeroes. `strip_sums`, of shape
// (strips, dims + 1, columns), gets each strip's share of the gradient of the weight's columns, and then of the shift.
// A thread's columns lie `quarter` apart, so that neighbouring threads add to neighbouring memory.
kernel void edge_terms_backward(device const float* grad, device const int* source, device const int* segments,
                                device const float* offsets, device atomic_float* grad_source,
                                device atomic_float* grad_target, device float* strip_sums, constant long& has_source,
                                constant long& has_target, constant long& dims, constant long& rows,
                                constant long& quarter, constant long& strip_rows,
                                uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, quarter, strip_rows);
  if (strip.first == strip.stop) return;
  // A target's edges mostly follow one another, and are summed before they need an atomic.
  int current = -1;
  float4 of_current = float4(0.0f), total = float4(0.0f), products[kMaxDims];
  for (uint d = 0; d < kMaxDims; ++d) products[d] = float4(0.0f);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Chunk<int> segment = load_segments(segments, strip, row), from = load_segments(source, strip, row);
    float4 values[kChunk];
    float offset[kChunk][kMaxDims];
    for (uint i = 0; i < kChunk; ++i) {
      for (uint j = 0; j < 4; ++j) values[i][j] = grad[(4 * (row + i) + j) * strip.width + strip.column];
      for (uint d = 0; d < kMaxDims; ++d) offset[i][d] = d < uint(dims) ? offsets[(row + i) * uint(dims) + d] : 0.0f;
    }
    for (uint i = 0; i < kChunk; ++i) {
      if (segment.at[i] < 0) continue;
      total += values[i];
      for (uint d = 0; d < kMaxDims; ++d) products[d] += values[i] * offset[i][d];
      if (has_source) add_to(grad_source, from.at[i], strip, values[i]);
      if (has_target && segment.at[i] != current) {
        add_to(grad_target, current, strip, of_current);
        current = segment.at[i];
        of_current = float4(0.0f);
      }
      of_current += values[i];
    }
  }
  add_to(grad_target, current, strip, of_current);
  for (uint j = 0; j < 4; ++j) {
    const uint first = (4 * (id / strip.width) * (uint(dims) + 1) + j) * strip.width + strip.column;
    for (uint d = 0; d < kMaxDims; ++d) {
      if (d < uint(dims)) strip_sums[first + 4 * d * strip.width] = products[d][j];
    }
    strip_sums[first + 4 * uint(dims) * strip.width] = total[j];
  }
}
