// A depthwise 3 × 3 convolution with a padding of 1 and a stride of 1 or 2, and its gradients, for one strip.
// It needs strips.metal.

constant constexpr uint kTaps = 9;

// A lane's row and column as it moves through a strip, kLanes pixels at a time, with no division on the way.
struct Position { uint row, column, row_step, column_step, width; };

inline Position first_position(Strip strip, uint width) {
  const uint pixel = strip.first + strip.lane;
  return {pixel / width, pixel % width, kLanes / width, kLanes % width, width};
}

inline Position next_position(Position now) {
  const uint column = now.column + now.column_step, carry = column >= now.width ? 1u : 0u;
  return {now.row + now.row_step + carry, carry ? column - now.width : column, now.row_step, now.column_step, now.width};
}

// One channel's filter, and the sides of its planes.
struct Filter {
  float taps[kTaps];
  uint log2_stride;  // With this, shifts take the place of multiplying and dividing by the stride.
  uint in_height, in_width, out_height, out_width;
};

inline Filter read_filter(device const float* weight, long stride, long in_height, long in_width) {
  Filter filter;
  for (uint tap = 0; tap < kTaps; ++tap) filter.taps[tap] = weight[tap];
  filter.log2_stride = uint(stride) - 1;
  filter.in_height = uint(in_height);
  filter.in_width = uint(in_width);
  filter.out_height = (filter.in_height + filter.log2_stride) >> filter.log2_stride;
  filter.out_width = (filter.in_width + filter.log2_stride) >> filter.log2_stride;
  return filter;
}

// Convolves one strip of the output.
inline void convolve_strip(device const float* plane, Filter filter, Strip strip, device float* out) {
  Position at = first_position(strip, filter.out_width);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kLanes, at = next_position(at)) {
    const uint row = at.row << filter.log2_stride, column = at.column << filter.log2_stride;
    float sum = 0.0f;
    for (uint down = 0; down < 3; ++down) {
      // A negative position wraps round to a large one.
      const bool has_row = row + down - 1 < filter.in_height;
      device const float* centre = plane + ((has_row ? row + down - 1 : row) * filter.in_width + column);
      for (uint across = 0; across < 3; ++across) {
        const bool inside = has_row && column + across - 1 < filter.in_width;
        sum = fma(filter.taps[3 * down + across], inside ? centre[int(across) - 1] : 0.0f, sum);
      }
    }
    out[pixel] = sum;
  }
}

// Takes one strip of the input. A pixel's gradient and its share of the filter's gradient need the same outputs, so one
// pass gives both. The strip's nine sums for the filter go to `partials`.
inline void convolve_strip_backward(device const float* plane, device const float* grads, Filter filter, Strip strip,
                                    device float* grad_plane, device float* partials) {
  const uint shift = filter.log2_stride;
  float sums[kTaps];
  for (uint tap = 0; tap < kTaps; ++tap) sums[tap] = 0.0f;
  Position at = first_position(strip, filter.in_width);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kLanes, at = next_position(at)) {
    const float value = plane[pixel];
    float sum = 0.0f;
    for (uint tap = 0; tap < kTaps; ++tap) {
      // These are the output's row and column times the stride. With a stride of 2, no output has an odd one.
      const uint row = at.row + 1 - tap / 3, column = at.column + 1 - tap % 3;
      if (((row | column) & shift) == 0 && row >> shift < filter.out_height && column >> shift < filter.out_width) {
        const float outer = grads[(row >> shift) * filter.out_width + (column >> shift)];
        sum = fma(filter.taps[tap], outer, sum);
        sums[tap] = fma(value, outer, sums[tap]);
      }
    }
    grad_plane[pixel] = sum;
  }
  for (uint tap = 0; tap < kTaps; ++tap) {
    const float total = simd_sum(sums[tap]);
    if (strip.lane == 0) partials[tap] = total;
  }
}
