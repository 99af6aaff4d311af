// A BatchNorm and its activation in training: two launches forward, and two backward.
// It needs epilogue.metal and strips.metal.
//
// In each pair, the first kernel leaves two partial results for each strip, and the second merges those of its channel.
// `statistics`, of shape (channels, 2), keeps the mean and the reciprocal of the standard deviation for the backward pair.

// A lane loads a burst of four pixels before it uses any, so that the loads can overlap.
constant constexpr uint kBurst = 4 * kLanes;

// Loads a lane's pixels from `pixel` on, with `filler` past the strip's end.
inline float4 load_burst(device const float* plane, Strip strip, uint pixel, float filler = 0.0f) {
  device const float* first = plane + pixel;
  float4 values;
  for (uint i = 0; i < 4; ++i) values[i] = pixel + i * kLanes < strip.stop ? first[i * kLanes] : filler;
  return values;
}

inline void store_burst(float4 values, device float* plane, Strip strip, uint pixel) {
  device float* first = plane + pixel;
  for (uint i = 0; i < 4; ++i) {
    if (pixel + i * kLanes < strip.stop) first[i * kLanes] = values[i];
  }
}

inline float total(float4 sums) { return simd_sum((sums.x + sums.y) + (sums.z + sums.w)); }

// Returns the gradient of an activation's input, given that of its output. The input is the affine map of `centred`.
inline float4 through_activation(float4 grads, float4 centred, Affine affine, uint activation) {
  const float4 values = activate(centred, affine, 0);
  if (activation == kSilu || activation == kSigmoid) {
    for (uint i = 0; i < 4; ++i) {
      const float share = sigmoid(values[i]), slope = share * (1.0f - share);
      grads[i] *= activation == kSilu ? fma(values[i], slope, share) : slope;
    }
  } else if (activation == kRelu) {
    for (uint i = 0; i < 4; ++i) grads[i] = values[i] <= 0.0f ? 0.0f : grads[i];
  } else if (activation == kLeakyRelu) {
    for (uint i = 0; i < 4; ++i) grads[i] = values[i] > 0.0f ? grads[i] : 0.1f * grads[i];
  }
  return grads;
}

// Gives each strip's mean, and its sum of squared deviations from that mean. The second pass reads from the cache.
kernel void norm_moments(device const float* x, device float* partials, constant long& samples,
                         constant long& channels, constant long& area, constant long& strip_pixels,
                         uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, samples, area, strip_pixels);
  if (strip.channel >= uint(channels)) return;
  device const float* plane = x + plane_start(strip, channels * area, area);
  const uint first = strip.first + strip.lane;
  float4 sums = float4(0.0f);
  for (uint pixel = first; pixel < strip.stop; pixel += kBurst) sums += load_burst(plane, strip, pixel);
  const float mean = total(sums) / float(strip.stop - strip.first);
  sums = float4(0.0f);
  for (uint pixel = first; pixel < strip.stop; pixel += kBurst) {
    const float4 deviations = load_burst(plane, strip, pixel, mean) - mean;
    sums += deviations * deviations;
  }
  const float squares = total(sums);
  if (strip.lane == 0) {
    partials[2 * strip.number] = mean;
    partials[2 * strip.number + 1] = squares;
  }
}

// With `from_batch` it normalises by the batch's statistics, and each channel's first strip updates the running ones.
// Otherwise it only reads those, and needs no `partials`.
kernel void norm_forward(device const float* x, device const float* partials, device const float* weight,
                         device const float* shift, device float* running_mean, device float* running_variance,
                         device long* batches_seen, device float* statistics, device float* out,
                         constant long& from_batch, constant float& momentum, constant float& eps,
                         constant long& activation, constant long& per_channel, constant long& samples,
                         constant long& channels, constant long& area, constant long& strip_pixels,
                         uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, samples, area, strip_pixels);
  if (strip.channel >= uint(channels)) return;
  const uint channel = strip.channel, strips = uint(per_channel), in_plane = strips / uint(samples);
  const float count = float(uint(samples) * uint(area));
  float mean, variance;
  if (from_batch) {
    device const float* moments = partials + 2 * channel * strips;
    const float usual_length = float(strip_pixels), last_length = float(area - (in_plane - 1) * strip_pixels);
    float sum = 0.0f, squares = 0.0f;
    for (uint i = strip.lane; i < strips; i += kLanes) {
      sum = fma(i % in_plane == in_plane - 1 ? last_length : usual_length, moments[2 * i], sum);
    }
    mean = simd_sum(sum) / count;
    for (uint i = strip.lane; i < strips; i += kLanes) {
      const float length = i % in_plane == in_plane - 1 ? last_length : usual_length, gap = moments[2 * i] - mean;
      squares += fma(length * gap, gap, moments[2 * i + 1]);
    }
    variance = simd_sum(squares) / count;
  } else {
    mean = running_mean[channel];
    variance = running_variance[channel];
  }
  const float reciprocal = precise::rsqrt(variance + eps);
  if (id == channel * strips * kLanes) {
    statistics[2 * channel] = mean;
    statistics[2 * channel + 1] = reciprocal;
    if (from_batch) {
      const float unbiased = variance * count / (count - 1.0f);
      running_mean[channel] = (1.0f - momentum) * running_mean[channel] + momentum * mean;
      running_variance[channel] = (1.0f - momentum) * running_variance[channel] + momentum * unbiased;
      if (channel == 0) batches_seen[0] += 1;
    }
  }

  const Affine affine = {weight[channel] * reciprocal, shift[channel]};
  const uint start = plane_start(strip, channels * area, area);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_burst(x + start, strip, pixel) - mean;
    store_burst(activate(centred, affine, uint(activation)), out + start, strip, pixel);
  }
}

// Gives each strip's share of the gradients of the BatchNorm's bias and weight.
kernel void norm_gradient_sums(device const float* x, device const float* grad, constant long& grad_step,
                               device const float* weight, device const float* shift, device const float* statistics,
                               constant long& activation, device float* partials, constant long& samples,
                               constant long& channels, constant long& area, constant long& strip_pixels,
                               uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, samples, area, strip_pixels);
  if (strip.channel >= uint(channels)) return;
  const float mean = statistics[2 * strip.channel], reciprocal = statistics[2 * strip.channel + 1];
  const Affine affine = {weight[strip.channel] * reciprocal, shift[strip.channel]};
  device const float* plane = x + plane_start(strip, channels * area, area);
  device const float* grads = grad + plane_start(strip, grad_step, area);
  float4 sums = float4(0.0f), products = float4(0.0f);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_burst(plane, strip, pixel, mean) - mean;
    const float4 inner = through_activation(load_burst(grads, strip, pixel), centred, affine, uint(activation));
    sums += inner;
    products += inner * centred;
  }
  const float for_shift = total(sums), for_weight = total(products) * reciprocal;
  if (strip.lane == 0) {
    partials[2 * strip.number] = for_shift;
    partials[2 * strip.number + 1] = for_weight;
  }
}

// It recomputes the activation's input from `x`, so the forward pass need not keep that.
kernel void norm_backward(device const float* x, device const float* grad, constant long& grad_step,
                          device const float* weight, device const float* shift, device const float* statistics,
                          constant long& activation, device const float* partials, device float* grad_x,
                          device float* grad_weight, device float* grad_shift, constant long& from_batch,
                          constant long& per_channel, constant long& samples, constant long& channels,
                          constant long& area, constant long& strip_pixels, uint id [[thread_position_in_grid]]) {
  const Strip strip = strip_of_thread(id, samples, area, strip_pixels);
  if (strip.channel >= uint(channels)) return;
  const uint channel = strip.channel, strips = uint(per_channel);
  float for_shift = 0.0f, for_weight = 0.0f;
  for (uint i = strip.lane; i < strips; i += kLanes) {
    for_shift += partials[2 * (channel * strips + i)];
    for_weight += partials[2 * (channel * strips + i) + 1];
  }
  for_shift = simd_sum(for_shift);
  for_weight = simd_sum(for_weight);
  if (id == channel * strips * kLanes) {
    grad_shift[channel] = for_shift;
    grad_weight[channel] = for_weight;
  }

  // The batch's mean and variance depend on every pixel. The running ones do not.
  const float mean = statistics[2 * channel], reciprocal = statistics[2 * channel + 1];
  const float share = 1.0f / float(uint(samples) * uint(area));
  const float by_mean = for_shift * share, by_variance = for_weight * reciprocal * share;
  const Affine affine = {weight[channel] * reciprocal, shift[channel]};
  const uint start = plane_start(strip, channels * area, area);
  device const float* grads = grad + plane_start(strip, grad_step, area);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_burst(x + start, strip, pixel) - mean;
    float4 inner = through_activation(load_burst(grads, strip, pixel), centred, affine, uint(activation));
    if (from_batch) inner -= centred * by_variance + by_mean;
    store_burst(inner * affine.scale, grad_x + start, strip, pixel);
  }
}
