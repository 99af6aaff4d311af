// What generated kernels call. It needs special/functions.metal.

namespace fused {

// Unlike Metal's max and min, these keep a NaN, as torch's do.
template <class T> inline T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> inline T minimum(T a, T b) { return b < a || b != b ? b : a; }

inline float log1p(float x) { return fabs(x) < 0.35f ? x + special::log1p_minus(x, 1.0f + x) : precise::log(1.0f + x); }

inline float expm1(float x) {
  const float tail = 1.0f / 24.0f + x * (1.0f / 120.0f + x * (1.0f / 720.0f + x * (1.0f / 5040.0f)));
  return fabs(x) < 0.35f ? x + x * x * (0.5f + x * (1.0f / 6.0f + x * tail)) : precise::exp(x) - 1.0f;
}

// Metal's tanh can overflow where the result is 1.
inline float bounded_tanh(float x) { return precise::tanh(minimum(maximum(x, -20.0f), 20.0f)); }

inline float logaddexp(float a, float b) {
  return a == b ? a + M_LN2_F : maximum(a, b) + special::softplus(-fabs(a - b));
}

// Small arguments take the Taylor series, and the others formula 7.1.26 of Abramowitz and Stegun.
inline float erf(float x) {
  const float q = x * x, t = 1.0f / (1.0f + 0.3275911f * fabs(x));
  const float series = 1.0f + q * (-1.0f / 3.0f + q * (0.1f + q * (-1.0f / 42.0f + q * (1.0f / 216.0f - q / 1320.0f))));
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return q < 0.25f ? 1.12837917f * x * series : copysign(1.0f - tail * precise::exp(-q), x);
}

// These two use Stirling's formula, and reflect an argument that is not positive.
inline float lgamma(float x) {
  if (isinf(x)) return INFINITY;
  const float z = x > 0.0f ? x : 1.0f - x;
  const float value = (z - 0.5f) * precise::log(z) - z + 0.918938533f + special::stirling_error(z, 1.0f / z);
  if (x > 0.0f) return value;
  const float sine = precise::sin(M_PI_F * (x - rint(x)));
  return 1.14472989f - 0.5f * precise::log(sine * sine) - value;
}

inline float digamma(float x) {
  const float z = x > 0.0f ? x : 1.0f - x, r = 1.0f / z;
  const float value = precise::log(z) - 0.5f * r + special::stirling_error_slope(z, r);
  if (x > 0.0f) return value;
  if (x == rint(x)) return x == 0.0f ? copysign(INFINITY, -x) : NAN;
  const float angle = M_PI_F * (x - rint(x));
  return value - M_PI_F * precise::cos(angle) / precise::sin(angle);
}

// Returns the value of the thread whose index differs from `id` in the bit `distance`. All threads must call it.
inline uint exchange(uint value, uint distance, uint id, threadgroup uint* scratch) {
  if (distance < 32) return simd_shuffle_xor(value, ushort(distance));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  scratch[id] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return scratch[id ^ distance];
}

inline float exchange(float value, uint distance, uint id, threadgroup uint* scratch) {
  return as_type<float>(exchange(as_type<uint>(value), distance, id, scratch));
}

inline long exchange(long value, uint distance, uint id, threadgroup uint* scratch) {
  const ulong low = exchange(uint(value), distance, id, scratch);
  return long(ulong(exchange(uint(ulong(value) >> 32), distance, id, scratch)) << 32 | low);
}

}  // namespace fused
