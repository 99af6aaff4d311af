// What follows a convolution: a BatchNorm or a bias, an activation, and the sum with a shortcut.
// The other files of this folder build on this one.
//
// Each batch comes with a `..._step`, the number of elements from one sample's start to the next's, so it may be a
// slice of the channels of a larger one. A negative `residual_step` means that there is no shortcut.
#include <metal_stdlib>
using namespace metal;

// The type of a tensor's elements. In the second library of kernels.py, this and all device pointers are half.
typedef float Stored;

// The values of `terms` and `activation`, as epilogue.py numbers them.
constant constexpr uint kBias = 1, kNorm = 2;
constant constexpr uint kSilu = 1, kRelu = 2, kLeakyRelu = 3, kSigmoid = 4;
// This bit of `activation` asks for a ReLU after the shortcut as well.
constant constexpr uint kFinalRelu = 8;

// One channel's BatchNorm or bias, folded to value × scale + shift.
struct Affine { float scale, shift; };

inline Affine fold(device const float* scale, device const float* shift, device const float* mean,
                   device const float* variance, uint terms, float eps, uint channel) {
  if (terms != kNorm) return {1.0f, terms == kBias ? float(shift[channel]) : 0.0f};
  const float factor = float(scale[channel]) * precise::rsqrt(float(variance[channel]) + eps);
  return {factor, float(shift[channel]) - float(mean[channel]) * factor};
}

// The fast functions are not defined where the exponential overflows.
inline float sigmoid(float value) { return value < -80.0f ? 0.0f : fast::divide(1.0f, 1.0f + fast::exp(-value)); }

// Applies the affine map and the activation, to four values so that one branch serves them all. Each comparison is
// written so that NaN passes, as it does in torch.
inline float4 activate(float4 sums, Affine affine, uint steps, float slope = 0.1f) {
  const uint activation = steps % kFinalRelu;
  float4 values;
  for (uint i = 0; i < 4; ++i) values[i] = fma(sums[i], affine.scale, affine.shift);
  if (activation == kSilu) {
    for (uint i = 0; i < 4; ++i) values[i] *= sigmoid(values[i]);
  } else if (activation == kSigmoid) {
    for (uint i = 0; i < 4; ++i) values[i] = sigmoid(values[i]);
  } else if (activation == kRelu) {
    for (uint i = 0; i < 4; ++i) values[i] = values[i] < 0.0f ? 0.0f : values[i];
  } else if (activation == kLeakyRelu) {
    for (uint i = 0; i < 4; ++i) values[i] = values[i] < 0.0f ? slope * values[i] : values[i];
  }
  return values;
}

// Adds the shortcut, if there is one, and writes the result to element `place` of a sample.
inline void store(float value, uint activation, device const float* residual, long residual_step, device float* out,
                  long out_step, uint sample, uint place) {
  if (residual_step >= 0) value += float(residual[sample * uint(residual_step) + place]);
  out[sample * uint(out_step) + place] = Stored(activation >= kFinalRelu && value < 0.0f ? 0.0f : value);
}

// A thread's part of the plane of `area` pixels from `first` on. Its pixels lie `lanes` apart, so that neighbouring
// threads touch neighbouring memory.
struct Stripe { uint sample, first, area, lane, lanes; };

// Takes a thread's pixels, less `centre`, through the whole epilogue. `out` may be `x` itself.
inline void finish(device const float* x, long x_step, Stripe stripe, float centre, Affine affine, uint activation,
                   float slope, device const float* residual, long residual_step, device float* out, long out_step) {
  const uint step = stripe.lanes, stop = stripe.first + stripe.area;
  device const float* sums = x + stripe.sample * uint(x_step);
  // A thread loads four pixels before it stores any, so that the loads can overlap.
  for (uint place = stripe.first + stripe.lane; place < stop; place += 4 * step) {
    float4 values;
    for (uint i = 0; i < 4; ++i) values[i] = place + i * step < stop ? float(sums[place + i * step]) - centre : 0.0f;
    values = activate(values, affine, activation, slope);
    for (uint i = 0; i < 4; ++i) {
      if (place + i * step >= stop) break;
      store(values[i], activation, residual, residual_step, out, out_step, stripe.sample, place + i * step);
    }
  }
}

kernel void epilogue(device const float* x, constant long& x_step, device const float* scale,
                     device const float* shift, device const float* mean, device const float* variance,
                     constant long& terms, constant float& eps, constant long& activation, constant float& slope,
                     device const float* residual, constant long& residual_step, device float* out,
                     constant long& out_step, constant long& samples, constant long& channels, constant long& area,
                     constant long& lanes, uint id [[thread_position_in_grid]]) {
  const uint plane = id / uint(lanes), sample = plane / uint(channels), channel = plane % uint(channels);
  if (sample >= uint(samples)) return;
  const Affine affine = fold(scale, shift, mean, variance, uint(terms), eps, channel);
  const Stripe stripe = {sample, channel * uint(area), uint(area), id % uint(lanes), uint(lanes)};
  finish(x, x_step, stripe, 0.0f, affine, uint(activation), slope, residual, residual_step, out, out_step);
}
