// The maximum of each segment of rows, which may come in any order, or with `smallest` its minimum.
// It follows bits.metal and rows.metal.
//
// Metal has no atomic maximum of floats, so values are compared as integer keys (see to_key). Maxima and sums of
// integers do not depend on their order, so the results are the same on every run.
//
//   values, winners      (rows, columns)
//   segments             (rows)           a row whose segment is outside [0, size) is left out
//   keys, winner_counts  (size, columns)  zeroed by the host; no value has the key 0, so it marks an empty segment

// A minimum is the negated maximum of the negated values.
inline float negated_if(long smallest, float value) { return smallest ? -value : value; }

// Raises `keys` to each segment's largest key. A thread needs an atomic only where the segment changes, which for
// sorted rows is seldom.
kernel void segment_max_keys(device const float* values, device const int* segments, device atomic_uint* keys,
                             constant long& size, constant long& smallest, constant long& rows, constant long& columns,
                             constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  device atomic_uint* column = keys + strip.column;
  // As a uint a negative segment is huge, so one comparison tests both ends of the range.
  uint current = UINT_MAX, best = 0;
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Chunk<float> value = load_chunk(values, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      if (uint(segment.at[i]) != current) {
        if (current < uint(size)) atomic_fetch_max_explicit(column + current * strip.width, best, memory_order_relaxed);
        current = uint(segment.at[i]);
        best = 0;
      }
      best = max(best, to_key(negated_if(smallest, value.at[i])));
    }
  }
  if (current < uint(size)) atomic_fetch_max_explicit(column + current * strip.width, best, memory_order_relaxed);
}

// Turns the keys back into floats. An empty segment gets 0.
kernel void segment_max_values(device const uint* keys, device float* out, constant long& count, constant long& smallest,
                               uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint key = keys[id];
  out[id] = key == 0 ? 0.0f : negated_if(smallest, from_key(key));
}

// Marks the winners, which are the values that equal their segment's maximum, and counts them.
kernel void segment_max_winners(device const float* values, device const int* segments, device const uint* keys,
                                device bool* winners, device atomic_int* winner_counts, constant long& size,
                                constant long& smallest, constant long& rows, constant long& columns,
                                constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  uint current = UINT_MAX, best = 0;
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Chunk<float> value = load_chunk(values, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    for (uint i = 0; i < kChunk; ++i) {
      if (row + i >= strip.stop) break;
      if (uint(segment.at[i]) != current) {
        current = uint(segment.at[i]);
        best = current < uint(size) ? keys[current * strip.width + strip.column] : 0;
      }
      const bool wins = to_key(negated_if(smallest, value.at[i])) == best;
      winners[(row + i) * strip.width + strip.column] = wins;
      if (wins) {
        atomic_fetch_add_explicit(winner_counts + current * strip.width + strip.column, 1, memory_order_relaxed);
      }
    }
  }
}

// Gives each winner its entry of `grad_per_winner`, of shape (size, columns), and every other value 0.
kernel void segment_max_backward(device const bool* winners, device const int* segments,
                                 device const float* grad_per_winner, device float* grad_values, constant long& size,
                                 constant long& rows, constant long& columns, constant long& strip_rows,
                                 uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Chunk<bool> wins = load_chunk(winners, strip, row);
    const Chunk<int> segment = load_segments(segments, strip, row);
    float grad[kChunk];
    for (uint i = 0; i < kChunk; ++i) {
      const bool is_winner = wins.at[i] && uint(segment.at[i]) < uint(size);
      grad[i] = is_winner ? grad_per_winner[uint(segment.at[i]) * strip.width + strip.column] : 0.0f;
    }
    for (uint i = 0; i < kChunk; ++i) {
      if (row + i < strip.stop) grad_values[(row + i) * strip.width + strip.column] = grad[i];
    }
  }
}
