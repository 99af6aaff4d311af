// One count's term of the likelihood. Needs negative_binomial_terms.metal.

// What depends on the dispersion alone: itself, its inverse, and its Stirling error with that error's slope.
inline float4 dispersion_terms(float inverse_root) {
  const float a = 1.0f / (inverse_root * inverse_root);
  const Dispersion value = for_value(a);
  return float4(a, value.inverse, value.stirling, for_gradients(a).stirling);
}

// The log-probability, and its derivatives in the logarithms of the mean and of the dispersion's inverse root.
inline float3 count_term(float x, float mean, float4 dispersion) {
  const float a = dispersion.x;
  const Dispersion with_value = {a, dispersion.y, dispersion.z}, with_slope = {a, dispersion.y, dispersion.w};
  return float3(log_prob(x, mean, with_value), a * ((x - mean) * special::reciprocal(a + mean)),
                -2.0f * a * gradients(x, mean, with_slope).y);
}
