// The layers that treat each channel by itself, in training: a depthwise convolution if `stride` is not 0, then a
// BatchNorm and an activation. It needs batch_norm_activation.metal and depthwise_conv2d.metal.
//
// Each pass has phases, and one may begin only when all of a channel's strips have ended the last. With one threadgroup
// for each channel, barriers ensure that, and one launch runs all phases. With more, the host launches each phase.
//
//   x, grad_x        (samples, channels, height, width)  the convolution's input, which is unused without one
//   sums, grad_sums  (samples, channels, area)           the norm's input
//   saved_stats      (channels, stats_per_channel)       the mean, the reciprocal of the standard deviation, and then
//                                                        room for the partial results of the channel's strips

constant constexpr uint kSimdGroups = 8;

// A SIMD group takes the strips `first`, `first + step` and so on of its channel.
struct Task { uint channel, first, step, lane; };

inline Task task_of_thread(uint group, uint thread_index, long groups_per_channel) {
  const uint groups = uint(groups_per_channel);
  return {group / groups, group % groups * kSimdGroups + thread_index / kLanes, groups * kSimdGroups,
          thread_index % kLanes};
}

inline uint area_after(long stride, long height, long width) {
  const uint log2_stride = stride == 2 ? 1u : 0u;
  return ((uint(height) + log2_stride) >> log2_stride) * ((uint(width) + log2_stride) >> log2_stride);
}

inline void store_pair(device float* partials, uint number, uint lane, float2 pair) {
  if (lane < 2) partials[2 * number + lane] = lane ? pair.y : pair.x;
}

// `phases` has a bit for each phase to run: 1 convolves and takes the moments, and 2 normalises. With `from_batch` the
// batch's statistics are used, and update the running ones. Otherwise the running ones are only read.
kernel void channel_layers_forward(
    device const float* x, device const float* taps, device float* sums, device const float* weight,
    device const float* shift, device float* running_mean, device float* running_variance, device long* batches_seen,
    device float* saved_stats, device float* out, constant float& momentum, constant float& eps,
    constant long& from_batch, constant long& activation, constant long& phases, constant long& samples,
    constant long& channels, constant long& height, constant long& width, constant long& stride,
    constant long& strip_pixels, constant long& stats_per_channel, constant long& groups_per_channel,
    uint group [[threadgroup_position_in_grid]], uint thread_index [[thread_index_in_threadgroup]]) {
  const Task task = task_of_thread(group, thread_index, groups_per_channel);
  const Strips strips = strips_of(samples, channels, area_after(stride, height, width), strip_pixels);
  const uint channel = task.channel;
  device float* channel_stats = saved_stats + channel * uint(stats_per_channel);
  for (uint number = task.first; number < (phases & 1 ? strips.in_channel : 0u); number += task.step) {
    const Strip strip = strip_of(strips, channel, number, task.lane);
    device float* plane = sums + plane_start(strips, strip, strips.area);
    if (stride) {
      const Filter filter = read_filter(taps + channel * kTaps, stride, height, width);
      convolve_strip(x + plane_start(strips, strip, uint(height) * uint(width)), filter, strip, plane);
    }
    // Each lane reads only the pixels that it wrote itself.
    if (from_batch) store_pair(channel_stats + 2, number, task.lane, moments_of_strip(plane, strip));
  }
  threadgroup_barrier(mem_flags::mem_device);
  if (!(phases & 2) || task.first >= strips.in_channel) return;

  const float2 moments = from_batch ? merge_moments(channel_stats + 2, strips, task.lane)
                                    : float2(running_mean[channel], running_variance[channel]);
  const float reciprocal = precise::rsqrt(moments.y + eps);
  if (task.first == 0 && task.lane == 0) {
    channel_stats[0] = moments.x;
    channel_stats[1] = reciprocal;
    if (from_batch) {
      const float count = float(strips.samples * strips.area), unbiased = moments.y * count / (count - 1.0f);
      running_mean[channel] = (1.0f - momentum) * running_mean[channel] + momentum * moments.x;
      running_variance[channel] = (1.0f - momentum) * running_variance[channel] + momentum * unbiased;
      if (channel == 0) batches_seen[0] += 1;
    }
  }
  const Norm norm = {moments.x, {weight[channel] * reciprocal, shift[channel]}, uint(activation)};
  for (uint number = task.first; number < strips.in_channel; number += task.step) {
    const Strip strip = strip_of(strips, channel, number, task.lane);
    const uint start = plane_start(strips, strip, strips.area);
    normalise_strip(sums + start, strip, norm, out + start);
  }
}

// The phases: 1 takes the strips' sums for the norm, 2 writes the norm's gradients, 4 writes the gradient of x and the
// strips' sums for the filter, and 8 adds those up. The samples of `grad` lie `grad_step` apart.
kernel void channel_layers_backward(
    device const float* x, device const float* taps, device const float* sums, device const float* weight,
    device const float* shift, device float* saved_stats, device const float* grad, device float* grad_x,
    device float* grad_taps, device float* grad_sums, device float* grad_weight, device float* grad_shift,
    constant long& grad_step, constant long& from_batch, constant long& activation, constant long& phases,
    constant long& samples, constant long& channels, constant long& height, constant long& width, constant long& stride,
    constant long& strip_pixels, constant long& stats_per_channel, constant long& groups_per_channel,
    uint group [[threadgroup_position_in_grid]], uint thread_index [[thread_index_in_threadgroup]]) {
  const Task task = task_of_thread(group, thread_index, groups_per_channel);
  const Strips strips = strips_of(samples, channels, area_after(stride, height, width), strip_pixels);
  const uint channel = task.channel;
  device float* channel_stats = saved_stats + channel * uint(stats_per_channel);
  device float* partials = channel_stats + 2;
  const float reciprocal = channel_stats[1];
  const Norm norm = {channel_stats[0], {weight[channel] * reciprocal, shift[channel]}, uint(activation)};
  for (uint number = task.first; number < (phases & 1 ? strips.in_channel : 0u); number += task.step) {
    const Strip strip = strip_of(strips, channel, number, task.lane);
    device const float* grads = grad + (strip.sample * uint(grad_step) + channel * strips.area);
    const float2 pair = gradient_sums_of_strip(sums + plane_start(strips, strip, strips.area), grads, strip, norm);
    store_pair(partials, number, task.lane, pair);
  }
  threadgroup_barrier(mem_flags::mem_device);

  if (phases & 2 && task.first < strips.in_channel) {
    const float shift_sum = merge_sums(partials, strips.in_channel, 2, task.lane);
    const float weight_sum = merge_sums(partials + 1, strips.in_channel, 2, task.lane) * reciprocal;
    if (task.first == 0 && task.lane == 0) {
      grad_shift[channel] = shift_sum;
      grad_weight[channel] = weight_sum;
    }
    const float share = 1.0f / float(strips.samples * strips.area);
    for (uint number = task.first; number < strips.in_channel; number += task.step) {
      const Strip strip = strip_of(strips, channel, number, task.lane);
      const uint start = plane_start(strips, strip, strips.area);
      device const float* grads = grad + (strip.sample * uint(grad_step) + channel * strips.area);
      input_gradient_of_strip(sums + start, grads, strip, norm, from_batch != 0, shift_sum * share,
                              weight_sum * reciprocal * share, grad_sums + start);
    }
  }
  if (!stride) return;
  threadgroup_barrier(mem_flags::mem_device);

  // With a stride of 2, the input's strips are four times as long, so there are no more of them than the output has.
  const Strips inputs = strips_of(samples, channels, uint(height) * uint(width), strip_pixels * stride * stride);
  for (uint number = task.first; number < (phases & 4 ? inputs.in_channel : 0u); number += task.step) {
    const Strip strip = strip_of(inputs, channel, number, task.lane);
    const uint start = plane_start(inputs, strip, inputs.area);
    convolve_strip_backward(x + start, grad_sums + plane_start(strips, strip, strips.area),
                            read_filter(taps + channel * kTaps, stride, height, width), strip, grad_x + start,
                            partials + number * kTaps);
  }
  threadgroup_barrier(mem_flags::mem_device);

  for (uint tap = task.first; tap < (phases & 8 ? kTaps : 0u); tap += task.step) {
    const float sum = merge_sums(partials + tap, inputs.in_channel, kTaps, task.lane);
    if (task.lane == 0) grad_taps[channel * kTaps + tap] = sum;
  }
}
