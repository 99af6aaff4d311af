// Adam's update. Needs functions.metal and gamma_term.metal.

struct AdamSettings {
  float first_rate, second_rate, step_size, root_correction_inverse, epsilon;
};

// Updates the moments of one parameter, and returns what to subtract from it.
inline float adam_step(float grad, device float* first_moment, device float* second_moment, AdamSettings settings) {
  const float first = *first_moment + (grad - *first_moment) * settings.first_rate;
  const float second = *second_moment + (grad * grad - *second_moment) * settings.second_rate;
  *first_moment = first;
  *second_moment = second;
  const float denominator = precise::sqrt(second) * settings.root_correction_inverse + settings.epsilon;
  return settings.step_size * fast::divide(first, denominator);
}

// The update of a guide, with a thread for each element of the flat vector.
//
// `parameters`, `previous` and the moments each hold `count` locations and then `count` unconstrained scales.
// If the loss is not finite, the parameters go back to the last ones that gave a finite loss.
kernel void svi_adam(device float* parameters, device float* previous, device float* first_moments,
                     device float* second_moments, device const float* grad_logs, device const float* weights,
                     device const float* noise, device const float* latest_loss, constant long& count,
                     constant float& loss_scale, constant float& first_rate, constant float& second_rate,
                     constant float& step_size, constant float& root_correction_inverse, constant float& epsilon,
                     uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint scale_id = uint(count) + id;
  if (!is_finite(latest_loss[0])) {
    parameters[id] = previous[id];
    parameters[scale_id] = previous[scale_id];
    return;
  }
  // The guide's entropy is log(scale) plus a constant, and the derivative of softplus is the sigmoid.
  const float2 before = float2(parameters[id], parameters[scale_id]);
  const float grad_scale = grad_logs[id] * noise[id] + fast::divide(weights[id], special::softplus(before.y));
  const float grad_unconstrained = fast::divide(grad_scale, 1.0f + precise::exp(-before.y));
  const float2 grad = float2(grad_logs[id], grad_unconstrained) * -loss_scale;

  const AdamSettings settings = {first_rate, second_rate, step_size, root_correction_inverse, epsilon};
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const uint i = k == 0 ? id : scale_id;
    // The loss has not seen a row that is outside the minibatch, and so does not vouch for it.
    if (weights[id] != 0.0f) previous[i] = before[k];
    parameters[i] = before[k] - adam_step(grad[k], first_moments + i, second_moments + i, settings);
  }
}
