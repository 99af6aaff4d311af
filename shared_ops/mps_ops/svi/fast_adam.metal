// The update that fast_adam.py explains, with a thread for each element of the flat vector. Needs functions.metal and
// gamma_term.metal.
//
// `parameters`, `previous` and the moments each hold `count` locations and then `count` unconstrained scales. The
// first `local_count` elements belong to local sites, and have rates of their own. If the loss is not finite, the
// parameters go back to the last ones that gave a finite loss.
kernel void svi_fast_adam(device float* parameters, device float* previous, device float* first_moments,
                          device float* second_moments, device const float* grad_logs, device const float* weights,
                          device const float* noise, device const float* latest_loss, constant long& count,
                          constant long& local_count, constant float& local_step, constant float& local_second_rate,
                          constant float& global_step, constant float& global_second_rate,
                          constant float& location_first_rate, constant float& scale_first_rate,
                          constant float& halving_scale, constant float& scale_share,
                          constant float& clip, constant float& epsilon, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint scale_id = uint(count) + id;
  if (!is_finite(latest_loss[0])) {
    parameters[id] = previous[id];
    parameters[scale_id] = previous[scale_id];
    return;
  }
  if (weights[id] == 0.0f) return;  // This element's row is not in the minibatch.
  const float2 before = float2(parameters[id], parameters[scale_id]);
  previous[id] = before.x;
  previous[scale_id] = before.y;

  // The loss's gradient, less the control variate. That of the scale is taken at a constant mean, and holds the
  // guide's entropy, which is the control variate's own expectation there. The derivative of softplus is the sigmoid.
  const float scale = special::softplus(before.y), normal = noise[id];
  const float value_over_mean = precise::exp(scale * (normal - 0.5f * scale));
  const float grad_location =
      fast::divide(1.0f - value_over_mean, scale * scale) - fast::divide(grad_logs[id], weights[id]);
  const float2 grad =
      float2(grad_location, fast::divide(grad_location * (normal - scale), 1.0f + precise::exp(-before.y)));

  const bool is_local = id < uint(local_count);
  const float step = fast::divide((is_local ? local_step : global_step) * halving_scale, halving_scale + scale);
  const float second_rate = is_local ? local_second_rate : global_second_rate;
  float after[2];
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const uint i = k == 0 ? id : scale_id;
    // The first gradient has no limit. Unlike clamp, this lets a NaN through, so that the next loss reports it.
    const float limit = clip * precise::sqrt(second_moments[i]);
    const float clipped = limit > 0.0f && fabs(grad[k]) > limit ? (grad[k] > 0.0f ? limit : -limit) : grad[k];
    const float first_rate = k == 0 ? location_first_rate : scale_first_rate;
    const float first = first_moments[i] + first_rate * (clipped - first_moments[i]);
    const float second = second_moments[i] + second_rate * (clipped * clipped - second_moments[i]);
    first_moments[i] = first;
    second_moments[i] = second;
    const float nesterov = first + first_rate * (clipped - first), share = k == 0 ? 1.0f : scale_share;
    after[k] = before[k] - share * step * fast::divide(nesterov, precise::sqrt(second) + epsilon);
  }
  const float new_scale = special::softplus(after[1]);
  parameters[id] = after[0] - 0.5f * (new_scale - scale) * (new_scale + scale);
  parameters[scale_id] = after[1];
}
