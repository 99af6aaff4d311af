// Reductions of runs of rows in a fixed order, the rows that hold extremes, each segment's last row, and the extremes
// of integers. It follows bits.metal and rows.metal.
//
//   values    (rows, columns)
//   order     (rows)            if `has_order`, the row of `values` that stands at each place
//   pointers  (size + 1)        each segment's first place, and then the end of the last
//   totals    (strips, columns) the result of each strip of `strip_rows` places that lies within one segment
//   out, grad (size, columns)
//
// A thread reduces four columns of one segment. With the strips' totals, no thread's loop is long even if a segment is.

// The values of `reduce`, as KERNEL_REDUCTIONS in reduction_kernels.py lists them.
constant constexpr long kSum = 0, kMean = 1, kMax = 2, kMin = 3, kMul = 4;

inline float neutral(long reduce) {
  return reduce == kMax ? -INFINITY : reduce == kMin ? INFINITY : reduce == kMul ? 1.0f : 0.0f;
}

// Combines `results` with the first `count` rows of a chunk, whose last real row fills the rest. NaN wins an extreme.
inline float4 combine(long reduce, float4 results, Vectors rows, uint count) {
  if (reduce == kMax || reduce == kMin) {
    const float sign = reduce == kMax ? 1.0f : -1.0f;
    for (uint i = 0; i < 4 * kChunk; ++i) {
      const float value = rows.at[i / 4][i % 4];
      if (sign * value > sign * results[i % 4] || isnan(value)) results[i % 4] = value;
    }
  } else if (reduce == kMul) {
    for (uint i = 0; i < kChunk; ++i) results = i < count ? results * rows.at[i] : results;
  } else {
    for (uint i = 0; i < kChunk; ++i) results = i < count ? results + rows.at[i] : results;
  }
  return results;
}

// A thread's columns, which lie a quarter of a row apart so that neighbouring threads read neighbouring memory. A
// column past the end is clamped, and is not stored.
struct Columns { uint4 at; uint lane, lanes, width; };

inline Columns columns_of_thread(uint id, long columns) {
  const uint width = uint(columns), lanes = (width + 3) / 4, lane = id % lanes;
  return {min(uint4(0u, 1u, 2u, 3u) * lanes + lane, width - 1), lane, lanes, width};
}

inline void store_row(float4 values, device float* row, Columns own) {
  for (uint j = 0; j < 4; ++j) {
    if (own.lane + j * own.lanes < own.width) row[own.at[j]] = values[j];
  }
}

// Combines `results` with the thread's values from place `first` up to `stop`.
inline float4 fold(float4 results, device const float* matrix, device const long* order, bool has_order, long reduce,
                   Columns own, uint first, uint stop) {
  for (uint place = first; place < stop; place += kChunk) {
    uint rows[kChunk];
    for (uint i = 0; i < kChunk; ++i) rows[i] = min(place + i, stop - 1);
    if (has_order) {
      for (uint i = 0; i < kChunk; ++i) rows[i] = uint(order[rows[i]]);
    }
    Vectors values;
    for (uint i = 0; i < kChunk; ++i) {
      for (uint j = 0; j < 4; ++j) values.at[i][j] = matrix[rows[i] * own.width + own.at[j]];
    }
    results = combine(reduce, results, values, stop - place);
  }
  return results;
}

// Returns how many pointers are at or before a place. The place's segment is one less, if that is in [0, size).
inline uint pointers_up_to(device const long* pointers, uint size, uint place) {
  uint low = 0, high = size + 1;
  while (low < high) {
    const uint middle = (low + high) / 2;
    if (pointers[middle] <= long(place)) low = middle + 1; else high = middle;
  }
  return low;
}

kernel void reduce_strips(device const float* values, device const long* order, device const long* pointers,
                          device float* totals, constant long& has_order, constant long& reduce, constant long& size,
                          constant long& rows, constant long& columns, constant long& strip_rows,
                          uint id [[thread_position_in_grid]]) {
  const Columns own = columns_of_thread(id, columns);
  const Strip strip = strip_of_thread(id, rows, own.lanes, strip_rows);
  if (strip.first == strip.stop) return;
  const uint next = pointers_up_to(pointers, uint(size), strip.first);
  if (next == 0 || next > uint(size) || pointers[next] < long(strip.stop)) return;
  const float4 none = float4(neutral(reduce));
  const float4 results = fold(none, values, order, has_order != 0, reduce, own, strip.first, strip.stop);
  store_row(results, totals + id / own.lanes * own.width, own);
}

// An empty segment gets 1 for a product, and otherwise 0.
kernel void reduce_segments(device const float* values, device const long* order, device const long* pointers,
                            device const float* totals, device float* out, constant long& has_order,
                            constant long& reduce, constant long& size, constant long& rows, constant long& columns,
                            constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Columns own = columns_of_thread(id, columns);
  const uint segment = id / own.lanes, length = uint(strip_rows);
  if (segment >= uint(size)) return;
  const uint first = uint(clamp(pointers[segment], 0l, rows));
  const uint stop = uint(clamp(pointers[segment + 1], long(first), rows));
  float4 results = float4(neutral(reduce));
  // A long segment has some places, then whole strips, and then some more places. Any of the three may be missing.
  uint rest = first;
  if (stop - first > length) {
    const uint first_strip = (first + length - 1) / length, stop_strip = stop / length;
    results = fold(results, values, order, has_order != 0, reduce, own, first, first_strip * length);
    results = fold(results, totals, order, false, reduce, own, first_strip, stop_strip);
    rest = stop_strip * length;
  }
  results = fold(results, values, order, has_order != 0, reduce, own, rest, stop);
  if (first == stop) results = float4(reduce == kMul ? 1.0f : 0.0f);
  else if (reduce == kMean) results /= float(stop - first);
  store_row(results, out + segment * own.width, own);
}

// The gradient of sums or means: each row gets its segment's, and a row outside all segments gets 0.
kernel void spread_segments(device float* grad_values, device const float* grad, device const long* pointers,
                            constant long& reduce, constant long& size, constant long& rows, constant long& columns,
                            constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  uint row = strip.first;
  while (row < strip.stop) {
    const uint next = pointers_up_to(pointers, uint(size), row);
    const uint stop = next > uint(size) ? strip.stop : uint(clamp(pointers[next], long(row + 1), long(strip.stop)));
    float share = 0.0f;
    if (next > 0 && next <= uint(size)) {
      share = grad[(next - 1) * strip.width + strip.column];
      if (reduce == kMean) share /= float(pointers[next] - pointers[next - 1]);
    }
    for (; row < stop; ++row) grad_values[row * strip.width + strip.column] = share;
  }
}

// Lowers each entry of `winners`, of shape (size, columns), to the first row whose key is that entry of `keys`, or with
// `last` raises it to the last. The keys are those of segment_max.metal. `index`, of shape (rows), has the segments.
kernel void winning_rows(device const float* values, device const int* index, device const uint* keys,
                         device atomic_int* winners, constant long& smallest, constant long& last, constant long& size,
                         constant long& rows, constant long& columns, constant long& strip_rows,
                         uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  for (uint row = strip.first; row < strip.stop; ++row) {
    if (uint(index[row]) >= uint(size)) continue;
    const uint place = uint(index[row]) * strip.width + strip.column;
    const float value = values[row * strip.width + strip.column];
    if (to_key(smallest ? -value : value) != keys[place]) continue;
    if (last) atomic_fetch_max_explicit(winners + place, int(row), memory_order_relaxed);
    else atomic_fetch_min_explicit(winners + place, int(row), memory_order_relaxed);
  }
}

// Raises each entry of `stops`, of shape (size) and zeroed by the host, to one more than its segment's last row.
kernel void find_last_rows(device const long* index, device atomic_uint* stops, constant long& size,
                           constant long& rows, uint row [[thread_position_in_grid]]) {
  if (row >= uint(rows) || index[row] < 0 || index[row] >= size) return;
  // In a run of one segment, only the last row needs an atomic.
  if (row + 1 < uint(rows) && index[row + 1] == index[row]) return;
  atomic_fetch_max_explicit(stops + index[row], row + 1, memory_order_relaxed);
}

// Copies those rows of a matrix of 32-bit words. An empty segment gets zeros.
kernel void take_last_rows(device const int* words, device const uint* stops, device int* out, constant long& size,
                           constant long& columns, uint id [[thread_position_in_grid]]) {
  const uint width = uint(columns), segment = id / width;
  if (segment >= uint(size)) return;
  out[id] = stops[segment] ? words[(stops[segment] - 1) * width + id % width] : 0;
}

// Raises `out` to each segment's maximum, or lowers it to its minimum. It must start with one of the segment's rows.
kernel void integer_extremes(device const int* values, device const long* index, device atomic_int* out,
                             constant long& smallest, constant long& size, constant long& rows, constant long& columns,
                             constant long& strip_rows, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, rows, columns, strip_rows);
  for (uint row = strip.first; row < strip.stop; row += kChunk) {
    const Chunk<int> value = load_chunk(values, strip, row);
    const Chunk<long> segment = load_chunk(index, {0, strip.first, strip.stop, 1}, row);
    for (uint i = 0; i < kChunk; ++i) {
      if (ulong(segment.at[i]) >= ulong(size)) continue;
      device atomic_int* extreme = out + (uint(segment.at[i]) * strip.width + strip.column);
      if (smallest) atomic_fetch_min_explicit(extreme, value.at[i], memory_order_relaxed);
      else atomic_fetch_max_explicit(extreme, value.at[i], memory_order_relaxed);
    }
  }
}
