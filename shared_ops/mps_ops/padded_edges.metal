// An edge list padded to a fixed length, and BatchNorm with ReLU over its real rows. Needs rows.metal.

// The edges, then `loops` self-loops that replace any given ones, then padding, whose target is -1.
// Padding gets harmless ends, spread out so that gradients do not pile onto one row.
// An index out of range turns fault[0] into NaN.
kernel void pad_edges(device const long* edges, device int* source, device int* target, device int* segments,
                      device float* fault, constant long& count, constant long& loops, constant long& sources,
                      constant long& targets, constant long& capacity, uint id [[thread_position_in_grid]]) {
  if (id >= uint(capacity)) return;
  const bool given = id < uint(count);
  const long from = given ? edges[id] : long(id) - count, to = given ? edges[uint(count) + id] : from;
  const bool in_range = from >= 0 && from < sources && to >= 0 && to < targets;
  if (given && !in_range) fault[0] = NAN;
  const bool real = given ? in_range && !(loops && from == to) : from < loops;
  source[id] = real ? int(from) : int(id % uint(sources));
  target[id] = real ? int(to) : int(id % uint(targets));
  segments[id] = real ? int(to) : -1;
}

// For each strip, the sums of x - pivot and of its square. A pivot near the mean keeps the variance accurate.
kernel void column_moments(device const float* x, device const int* segments, device const float* pivots,
                           device float* sums, constant long& rows, constant long& columns, constant long& span,
                           uint id [[thread_position_in_grid]]) {
  const Strip mine = strip(id, rows, columns, span);
  if (mine.first == mine.stop) return;
  const float pivot = pivots[mine.column];
  float sum = 0.0f, squares = 0.0f;
  for (uint row = mine.first; row < mine.stop; row += kAhead) {
    const Ahead<float> value = load_ahead(x, mine, row);
    const Ahead<int> segment = segments_ahead(segments, mine, row);
    for (uint i = 0; i < kAhead; ++i) {
      const float centred = segment.at[i] >= 0 && row + i < mine.stop ? value.at[i] - pivot : 0.0f;
      sum += centred;
      squares += centred * centred;
    }
  }
  sums[2 * id - mine.column] = sum;
  sums[2 * id - mine.column + mine.width] = squares;
}

// (x - mean) * scale + shift, from the three rows of `affine`.
struct Affine { float mean, scale, shift; };

inline Affine read_affine(device const float* affine, Strip strip) {
  return {affine[strip.column], affine[strip.width + strip.column], affine[2 * strip.width + strip.column]};
}

inline float apply(Affine affine, float x) { return fma(x - affine.mean, affine.scale, affine.shift); }

// Whether a value reaches the output. NaN does, as through torch's ReLU.
inline bool passes(float y, int segment, long relu) { return segment >= 0 && !(relu && y <= 0.0f); }

kernel void norm_relu(device const float* x, device const int* segments, device const float* affines,
                      device float* out, constant long& relu, constant long& rows, constant long& columns,
                      constant long& span, uint id [[thread_position_in_grid]]) {
  const Strip mine = strip(id, rows, columns, span);
  const Affine affine = read_affine(affines, mine);
  for (uint row = mine.first; row < mine.stop; row += kAhead) {
    const Ahead<float> value = load_ahead(x, mine, row);
    const Ahead<int> segment = segments_ahead(segments, mine, row);
    for (uint i = 0; i < kAhead; ++i) {
      const float y = apply(affine, value.at[i]);
      if (row + i < mine.stop) out[(row + i) * mine.width + mine.column] = passes(y, segment.at[i], relu) ? y : 0.0f;
    }
  }
}

// For each strip, the sums of the gradient g that passes the ReLU, and of g (x - mean).
kernel void norm_relu_sums(device const float* x, device const float* grad, device const int* segments,
                           device const float* affines, device float* sums, constant long& relu, constant long& rows,
                           constant long& columns, constant long& span, uint id [[thread_position_in_grid]]) {
  const Strip mine = strip(id, rows, columns, span);
  if (mine.first == mine.stop) return;
  const Affine affine = read_affine(affines, mine);
  float sum = 0.0f, products = 0.0f;
  for (uint row = mine.first; row < mine.stop; row += kAhead) {
    const Ahead<float> value = load_ahead(x, mine, row), g = load_ahead(grad, mine, row);
    const Ahead<int> segment = segments_ahead(segments, mine, row);
    for (uint i = 0; i < kAhead; ++i) {
      if (row + i < mine.stop && passes(apply(affine, value.at[i]), segment.at[i], relu)) {
        sum += g.at[i];
        products += g.at[i] * (value.at[i] - affine.mean);
      }
    }
  }
  sums[2 * id - mine.column] = sum;
  sums[2 * id - mine.column + mine.width] = products;
}

// scale (g - offset - (x - mean) slope), with the two rows of `through_statistics`. `out` may be `grad`.
kernel void norm_relu_backward(device const float* x, device const float* grad, device const int* segments,
                               device const float* affines, device const float* through_statistics, device float* out,
                               constant long& relu, constant long& rows, constant long& columns, constant long& span,
                               uint id [[thread_position_in_grid]]) {
  const Strip mine = strip(id, rows, columns, span);
  const Affine affine = read_affine(affines, mine);
  const float offset = through_statistics[mine.column], slope = through_statistics[mine.width + mine.column];
  for (uint row = mine.first; row < mine.stop; row += kAhead) {
    const Ahead<float> value = load_ahead(x, mine, row), g = load_ahead(grad, mine, row);
    const Ahead<int> segment = segments_ahead(segments, mine, row);
    for (uint i = 0; i < kAhead; ++i) {
      const float passed = passes(apply(affine, value.at[i]), segment.at[i], relu) ? g.at[i] : 0.0f;
      const float result = affine.scale * (passed - offset - (value.at[i] - affine.mean) * slope);
      if (row + i < mine.stop) out[(row + i) * mine.width + mine.column] = segment.at[i] >= 0 ? result : 0.0f;
    }
  }
}
