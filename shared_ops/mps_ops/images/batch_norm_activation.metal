// The steps of a BatchNorm and its activation in training, for one strip. It needs epilogue.metal and strips.metal.
//
// In both passes, each strip first stores two partial results in its channel's `partials`. Those are then merged, and
// the strips are read once more.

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

// Returns a strip's mean, and its sum of squared deviations from that mean. The second pass reads from the cache.
inline float2 moments_of_strip(device const float* plane, Strip strip) {
  const uint first = strip.first + strip.lane;
  float4 sums = float4(0.0f);
  for (uint pixel = first; pixel < strip.stop; pixel += kBurst) sums += load_chunk(plane, strip, pixel);
  const float mean = total(sums) / float(strip.stop - strip.first);
  sums = float4(0.0f);
  for (uint pixel = first; pixel < strip.stop; pixel += kBurst) {
    const float4 deviations = load_chunk(plane, strip, pixel, mean) - mean;
    sums += deviations * deviations;
  }
  return float2(mean, total(sums));
}

// Returns a channel's mean and variance, given the moments of its strips.
inline float2 merge_moments(device const float* partials, Strips strips, uint lane) {
  const float count = float(strips.samples * strips.area);
  float sum = 0.0f, squares = 0.0f;
  for (uint i = lane; i < strips.in_channel; i += kLanes) {
    const Strip strip = strip_of(strips, 0, i, lane);
    sum = fma(float(strip.stop - strip.first), partials[2 * i], sum);
  }
  const float mean = simd_sum(sum) / count;
  for (uint i = lane; i < strips.in_channel; i += kLanes) {
    const Strip strip = strip_of(strips, 0, i, lane);
    const float gap = partials[2 * i] - mean;
    squares += fma(float(strip.stop - strip.first) * gap, gap, partials[2 * i + 1]);
  }
  return float2(mean, simd_sum(squares) / count);
}

// A channel's output is the activation of `affine` applied to x - mean.
struct Norm {
  float mean;
  Affine affine;
  uint activation;
};

inline void normalise_strip(device const float* plane, Strip strip, Norm norm, device float* out) {
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_chunk(plane, strip, pixel) - norm.mean;
    store_chunk(activate(centred, norm.affine, norm.activation), out, strip, pixel);
  }
}

// Returns a strip's sums of the gradient of the activation's input, and of that gradient times x - mean.
// The activation's input is recomputed from x, so the forward pass need not keep it.
inline float2 gradient_sums_of_strip(device const float* plane, device const float* grads, Strip strip, Norm norm) {
  float4 sums = float4(0.0f), products = float4(0.0f);
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_chunk(plane, strip, pixel, norm.mean) - norm.mean;
    const float4 inner = through_activation(load_chunk(grads, strip, pixel), centred, norm.affine, norm.activation);
    sums += inner;
    products += inner * centred;
  }
  return float2(total(sums), total(products));
}

// Returns the sum of `count` partial results that lie `step` apart.
inline float merge_sums(device const float* partials, uint count, uint step, uint lane) {
  float sum = 0.0f;
  for (uint i = lane; i < count; i += kLanes) sum += partials[i * step];
  return simd_sum(sum);
}

// Writes the gradient of x. The batch's mean and variance depend on every pixel, and `grad_mean` and `grad_variance`
// are the terms that they add.
inline void input_gradient_of_strip(device const float* plane, device const float* grads, Strip strip, Norm norm,
                                    bool from_batch, float grad_mean, float grad_variance, device float* out) {
  for (uint pixel = strip.first + strip.lane; pixel < strip.stop; pixel += kBurst) {
    const float4 centred = load_chunk(plane, strip, pixel) - norm.mean;
    float4 inner = through_activation(load_chunk(grads, strip, pixel), centred, norm.affine, norm.activation);
    if (from_batch) inner -= centred * grad_variance + grad_mean;
    store_chunk(inner * norm.affine.scale, out, strip, pixel);
  }
}
