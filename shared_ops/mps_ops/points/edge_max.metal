// The maximum over each target's edges, and the backward pass of the BatchNorm, ReLU and linear map before it, which
// visits only the edges that won a maximum. It follows bits.metal and edge_norms.metal.
//
//   x, grad_x        (rows, columns)               the layer's input, with a row for each padded edge
//   coefficients     (4, columns)                  the norm's mean, scale, shift and inverse_std
//   messages         (rows, outputs)               what the linear map made of it
//   segments         (rows)                        each row's target, or -1 for padding
//   keys             (size, outputs)               the maxima, as to_key gives them; zeroed by the host
//   weight           (outputs, columns)
//   grad_per_winner  (size, outputs)               a maximum's gradient, divided by the number of its winners
//   wins_by_output   (rows / 32, outputs)          bit b of word w says that row 32 w + b won the output
//   wins_by_row      (rows, 4 ceil(outputs / 128)) bit b of word w says that the row won output 32 w + b
//
// `columns` and `outputs` are multiples of 4, and a thread takes four neighbours as one vector.

// A thread loads this many rows before it uses any, so that the loads can overlap.
constant constexpr uint kBurst = 4;
// The rows of which a thread finds the maxima. `rows` is a multiple of it.
constant constexpr uint kKeyRows = 64;

inline void raise_keys(device atomic_uint* keys, int segment, uint outputs, float4 best) {
  if (segment < 0) return;
  for (uint j = 0; j < 4; ++j) {
    atomic_fetch_max_explicit(keys + (uint(segment) * outputs + j), to_key(best[j]), memory_order_relaxed);
  }
}

// A thread needs atomics only where the target changes, which for sorted edges is seldom.
kernel void edge_max_keys(device const float4* messages, device const int* segments, device atomic_uint* keys,
                          constant long& rows, constant long& outputs, uint id [[thread_position_in_grid]]) {
  const uint fours = uint(outputs) / 4, four = id % fours, first = id / fours * kKeyRows;
  if (first >= uint(rows)) return;
  int current = -1;
  float4 best = float4(0.0f);
  for (uint row = first; row < first + kKeyRows; row += kBurst) {
    float4 values[kBurst];
    int segment[kBurst];
    for (uint i = 0; i < kBurst; ++i) {
      values[i] = messages[(row + i) * fours + four];
      segment[i] = segments[row + i];
    }
    for (uint i = 0; i < kBurst; ++i) {
      if (segment[i] != current) {
        raise_keys(keys + 4 * four, current, uint(outputs), best);
        current = segment[i];
        best = values[i];
      }
      for (uint j = 0; j < 4; ++j) best[j] = values[i][j] > best[j] || isnan(values[i][j]) ? values[i][j] : best[j];
    }
  }
  raise_keys(keys + 4 * four, current, uint(outputs), best);
}

// Counts the winners among a target's rows in one word, whose bits are set in `rows`.
inline void count_winners(device atomic_int* counts, int segment, uint outputs, uint4 wins, uint rows) {
  for (uint j = 0; j < 4; ++j) {
    const int count = int(popcount(wins[j] & rows));
    if (count) atomic_fetch_add_explicit(counts + (uint(segment) * outputs + j), count, memory_order_relaxed);
  }
}

// Marks and counts the winners. A thread takes the 32 rows of one word.
kernel void edge_max_winners(device const float4* messages, device const int* segments, device const float4* maxima,
                             device uint4* wins_by_output, device atomic_int* winner_counts, constant long& rows,
                             constant long& outputs, uint id [[thread_position_in_grid]]) {
  const uint fours = uint(outputs) / 4, four = id % fours, first = id / fours * 32;
  if (first >= uint(rows)) return;
  int current = -1;
  uint4 wins = uint4(0u);
  uint run_start = 0;
  float4 best = float4(0.0f);
  for (uint offset = 0; offset < 32; offset += kBurst) {
    float4 values[kBurst];
    int segment[kBurst];
    for (uint i = 0; i < kBurst; ++i) {
      values[i] = messages[(first + offset + i) * fours + four];
      segment[i] = segments[first + offset + i];
    }
    for (uint i = 0; i < kBurst; ++i) {
      if (segment[i] != current) {
        count_winners(winner_counts + 4 * four, current, uint(outputs), wins, UINT_MAX << run_start);
        current = segment[i];
        run_start = offset + i;
        best = maxima[uint(max(current, 0)) * fours + four];
      }
      const uint bit = current >= 0 ? 1u << (offset + i) : 0u;
      for (uint j = 0; j < 4; ++j) wins[j] |= values[i][j] == best[j] || isnan(values[i][j]) ? bit : 0u;
    }
  }
  count_winners(winner_counts + 4 * four, current, uint(outputs), wins, UINT_MAX << run_start);
  wins_by_output[id] = wins;
}

// Transposes the winners' bits. A thread takes a square of 32 rows and 32 outputs, and swaps its off-diagonal
// quarters, then those of each quarter, and so on.
kernel void edge_max_transpose(device const uint4* wins_by_output, device uint* wins_by_row, constant long& rows,
                               constant long& outputs, uint id [[thread_position_in_grid]]) {
  const uint fours = uint(outputs) / 4, words = (fours + 31) / 32 * 4, word = id % words, first = id / words * 32;
  if (first >= uint(rows)) return;
  uint square[32];
  for (uint i = 0; i < 8; ++i) {
    uint4 wins = uint4(0u);
    if (8 * word + i < fours) wins = wins_by_output[first / 32 * fours + 8 * word + i];
    for (uint j = 0; j < 4; ++j) square[4 * i + j] = wins[j];
  }
  for (uint round = 0; round < 5; ++round) {
    // The mask has the lower `side` bits of every 2 × side: 0x0000ffff, 0x00ff00ff, and at last 0x55555555.
    const uint side = 16u >> round, mask = UINT_MAX / ((1u << side) + 1);
    for (uint i = 0; i < 32; ++i) {
      if (i & side) continue;
      const uint swapped = ((square[i] >> side) ^ square[i | side]) & mask;
      square[i] ^= swapped << side;
      square[i | side] ^= swapped;
    }
  }
  for (uint i = 0; i < 32; ++i) wins_by_row[(first + i) * words + word] = square[i];
}

// A threadgroup of edge_max_sums takes kSumOutputs outputs and kSumLanes × kSumFours vectors of columns. It keeps the
// winners and the targets of kSumWords words of rows in threadgroup memory, so that only a winner's values are far away.
constant constexpr uint kSumOutputs = 32, kSumLanes = 8, kSumFours = 2, kSumWords = 32;

// For each strip of rows, output and column, sums the winners' gradient where the ReLU lets the column pass, and that
// gradient times x - mean. `strip_sums` has the shape (strips, 2, outputs, columns). The gradients of all the layer's
// parameters follow from their totals. `rows` and `strip_rows` are multiples of 32 kSumWords.
kernel void edge_max_sums(device const float4* x, device const int* segments, device const float4* coefficients,
                          device const uint* wins_by_output, device const float* grad_per_winner,
                          device float4* strip_sums, constant long& relu, constant long& rows, constant long& columns,
                          constant long& outputs, constant long& strip_rows,
                          uint group [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint wins[kSumWords * kSumOutputs];
  threadgroup uint targets[kSumWords * 32];
  const uint fours = uint(columns) / 4, width = uint(outputs), down = (width + kSumOutputs - 1) / kSumOutputs;
  const uint across = (fours + kSumLanes * kSumFours - 1) / (kSumLanes * kSumFours), strip = group / down / across;
  const uint first_output = group % down * kSumOutputs, slot = index / kSumLanes, output = first_output + slot;
  const uint first_four = group / down % across * kSumLanes * kSumFours + index % kSumLanes;
  // A vector beyond the last repeats the last, and is not stored.
  uint four[kSumFours];
  Norms norms[kSumFours];
  float4 sums[kSumFours], products[kSumFours];
  for (uint i = 0; i < kSumFours; ++i) {
    four[i] = min(first_four + i * kSumLanes, fours - 1);
    norms[i] = read_norms(coefficients, four[i], fours, relu != 0);
    sums[i] = products[i] = float4(0.0f);
  }
  const uint stop = min((strip + 1) * uint(strip_rows), uint(rows));
  for (uint first = strip * uint(strip_rows); first < stop; first += 32 * kSumWords) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = index; i < 32 * kSumWords; i += kSumOutputs * kSumLanes) {
      const uint own = first_output + i % kSumOutputs;
      wins[i] = own < width ? wins_by_output[(first / 32 + i / kSumOutputs) * width + own] : 0u;
      targets[i] = uint(segments[first + i]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    // Each round takes the thread's next winner, in whichever word, so that the threads of a SIMD group all have work.
    for (uint next = 0, bits = 0; bits || next < kSumWords; bits &= bits - 1) {
      while (!bits && next < kSumWords) bits = wins[next++ * kSumOutputs + slot];
      if (!bits) break;
      const uint row = 32 * (next - 1) + ctz(bits);
      const float grad = grad_per_winner[targets[row] * width + output];
      for (uint i = 0; i < kSumFours; ++i) {
        const float4 centred = float4(x[(first + row) * fours + four[i]]) - norms[i].mean;
        for (uint j = 0; j < 4; ++j) {
          if (passes(norms[i], centred, j)) {
            sums[i][j] += grad;
            products[i][j] += grad * centred[j];
          }
        }
      }
    }
  }
  for (uint i = 0; i < kSumFours; ++i) {
    if (output < width && first_four + i * kSumLanes < fours) {
      strip_sums[(2 * strip * width + output) * fours + four[i]] = sums[i];
      strip_sums[((2 * strip + 1) * width + output) * fours + four[i]] = products[i];
    }
  }
}

// Writes the gradient of x. A row's share of the linear map's gradient is summed from the outputs that it won, and goes
// straight through the ReLU and the norm, as in norm_relu_backward. `sums`, of shape (2, columns), has the gradients of
// the norm's bias and weight.
kernel void edge_max_backward(device const float4* x, device const int* segments, device const float4* coefficients,
                              device const uint4* wins_by_row, device const float* grad_per_winner,
                              device const float4* weight, device const float4* sums, device const float* num_replaced,
                              device float4* grad_x, constant long& num_listed, constant long& use_batch_stats,
                              constant long& relu, constant long& rows, constant long& columns, constant long& outputs,
                              constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const uint fours = uint(columns) / 4, four = id % fours, blocks = (uint(outputs) + 127) / 128;
  const uint first = id / fours * uint(strip_rows), stop = min(first + uint(strip_rows), uint(rows));
  const Norms norms = read_norms(coefficients, four, fours, relu != 0);
  const float row_share = use_batch_stats ? 1.0f / (float(num_listed) - num_replaced[0]) : 0.0f;
  const float4 offset = float4(sums[four]) * row_share;
  const float4 slope = float4(sums[fours + four]) * row_share * norms.inverse_std;
  for (uint row = first; row < stop; ++row) {
    const float4 values = x[row * fours + four];
    const int segment = segments[row];
    float4 grads = float4(0.0f);
    for (uint block = 0; block < blocks; ++block) {
      const uint4 wins = wins_by_row[row * blocks + block];
      for (uint word = 0; word < 4; ++word) {
        for (uint bits = wins[word]; bits; bits &= bits - 1) {
          const uint output = 128 * block + 32 * word + ctz(bits);
          const float grad = grad_per_winner[uint(segment) * uint(outputs) + output];
          grads += float4(weight[output * fours + four]) * grad;
        }
      }
    }
    const float4 centred = values - norms.mean;
    grads = norms.scale * (through_relu(norms, centred, grads) - offset - centred * slope);
    grad_x[row * fours + four] = segment >= 0 ? grads : float4(0.0f);
  }
}
