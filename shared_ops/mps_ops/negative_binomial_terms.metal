// The negative binomial log-probability of count x, for mean m and dispersion a. Needs special.metal.
//
// The textbook formula subtracts terms a million times larger than its result. With n = a + x, s = a + m,
// d = (x - m) / s, L(t) = log(1 + t) - t and E = stirling_error, it equals, for x > 0,
//   a L(d) + x L(-a d / x) + log(a / (2 pi x n)) / 2 + E(n) - E(a) - E(x),
// in which nothing cancels. Its derivative is a d / m in m, and L(d) + x / (2 a n) + E'(n) - E'(a) in a.

// What depends on the dispersion alone, and so can serve a whole column.
struct Dispersion {
  float a, inverse, stirling;
};

inline Dispersion for_value(float a) {
  const float inverse = special::reciprocal(a);
  return {a, inverse, special::stirling_error(a, inverse)};
}

inline Dispersion for_gradients(float a) {
  const float inverse = special::reciprocal(a);
  return {a, inverse, special::stirling_error_slope(a, inverse)};
}

inline bool in_domain(float x, float m, float a) { return x >= 0.0f && m >= 0.0f && a > 0.0f; }

inline float log_prob(float x, float m, Dispersion dispersion) {
  const float a = dispersion.a, n = a + x, per_s = special::reciprocal(a + m);
  const float d = (x - m) * per_s, u = n * per_s, ad = a * d;
  float rest = ad;
  if (x > 0.0f) {
    const float per_x = special::reciprocal(x), per_n = special::reciprocal(n);
    rest = x * special::log1p_minus(-ad * per_x, u * m * per_x) + 0.5f * fast::log(a * per_n * per_x * 0.159154943f) +
           (special::stirling_error(n, per_n) - dispersion.stirling) - special::stirling_error(x, per_x);
  }
  return in_domain(x, m, a) ? a * special::log1p_minus(d, u) + rest : NAN;
}

// The derivatives in the mean and in the dispersion.
inline float2 gradients(float x, float m, Dispersion dispersion) {
  const float a = dispersion.a, n = a + x, per_s = special::reciprocal(a + m), d = (x - m) * per_s;
  float by_mean = -a * per_s, by_dispersion = special::log1p_minus(d, n * per_s);
  if (x > 0.0f) {
    const float per_n = special::reciprocal(n);
    by_mean = fast::divide(a * d, m);
    by_dispersion += 0.5f * x * per_n * dispersion.inverse +
                     (special::stirling_error_slope(n, per_n) - dispersion.stirling);
  }
  return in_domain(x, m, a) ? float2(by_mean, by_dispersion) : float2(NAN, NAN);
}
