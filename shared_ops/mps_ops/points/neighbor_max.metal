// The maximum of each target's neighbours' rows, read where they lie. It follows bits.metal.
//
// A thread takes one column of one target. Neighbouring threads take neighbouring columns, so together they read
// consecutive memory.
//
//   values, grad_values       (sources, columns)
//   neighbors                 (edges)             the source of each edge, sorted by target
//   starts                    (targets + 1)       each target's first edge, and then the number of edges
//   out, grad, winner_counts  (targets, columns)  of `count` elements

// Writes each maximum, or 0 without a neighbour, and the number of neighbours whose value equals it.
kernel void neighbor_max(device const float* values, device const int* neighbors, device const int* starts,
                         device float* out, device int* winner_counts, constant long& count, constant long& columns,
                         constant long& sources, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint width = uint(columns), target = id / width, column = id % width, stop = uint(starts[target + 1]);
  uint best = 0;
  int winners = 0;
  for (uint edge = uint(starts[target]); edge < stop; ++edge) {
    const uint key = to_key(values[min(uint(neighbors[edge]), uint(sources) - 1) * width + column]);
    winners = key > best ? 1 : winners + int(key == best);
    best = max(best, key);
  }
  out[id] = winners ? from_key(best) : 0.0f;
  winner_counts[id] = winners;
}

// Shares each maximum's gradient among its winners. The host zeroes `grad_values`.
kernel void neighbor_max_backward(device const float* values, device const int* neighbors, device const int* starts,
                                  device const float* out, device const int* winner_counts, device const float* grad,
                                  device atomic_float* grad_values, constant long& count, constant long& columns,
                                  constant long& sources, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count) || winner_counts[id] == 0) return;
  const uint width = uint(columns), target = id / width, column = id % width, stop = uint(starts[target + 1]);
  const uint best = to_key(out[id]);
  const float share = grad[id] / float(winner_counts[id]);
  for (uint edge = uint(starts[target]); edge < stop; ++edge) {
    const uint place = min(uint(neighbors[edge]), uint(sources) - 1) * width + column;
    if (to_key(values[place]) == best) atomic_fetch_add_explicit(grad_values + place, share, memory_order_relaxed);
  }
}
