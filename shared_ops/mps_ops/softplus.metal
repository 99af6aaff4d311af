// log(1 + exp(x)), accurate where it is tiny. Needs special.metal.

kernel void softplus_forward(device const float* x, device float* out, constant long& count,
                             uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const float t = precise::exp(-fabs(x[id]));
  // max drops a NaN, but t keeps it.
  out[id] = max(x[id], 0.0f) + (t + special::log1p_minus(t, 1.0f + t));
}
