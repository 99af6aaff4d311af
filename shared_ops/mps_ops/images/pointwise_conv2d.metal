// A 1 × 1 convolution for training, and its gradients. It needs products.metal.

inline void multiply_planes(device const float* x, Weights weights, device float* out, uint samples, uint area,
                            Tile tile, threadgroup float4* staged_terms, threadgroup float4* staged_weights) {
  const Pixels own = pixels_of_thread(tile, samples, area);
  const Channels input = {x, own.sample * (weights.terms * area) + own.place, area};
  const Sums sums = multiply(input, weights, tile, staged_terms, staged_weights);
  const uint first = tile.first_filter + tile.row * kFilters;
  const uint4 to = (own.sample * weights.filters + first) * area + own.place;
  write_sums(sums, own, out, to, area, int(weights.filters) - int(first));
}

kernel void pointwise(device const float* x, device const float* weight, device float* out, constant long& samples,
                      constant long& channels, constant long& area, constant long& filters, constant long& rows,
                      uint group [[threadgroup_position_in_grid]], uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged_terms[kStagedTerms];
  threadgroup float4 staged_weights[kStagedWeights];
  const Tile tile = tile_of_thread(group, lane, uint(rows), uint(filters));
  const Weights weights = {weight, uint(filters), uint(channels), false};
  multiply_planes(x, weights, out, uint(samples), uint(area), tile, staged_terms, staged_weights);
}

// Writes the gradient of the input. To save a launch, it also adds up the `partials` of pointwise_weight_gradient.
kernel void pointwise_backward(device const float* grad, device const float* weight, device const float* partials,
                               device float* grad_x, device float* grad_weight, constant long& samples,
                               constant long& channels, constant long& area, constant long& filters,
                               constant long& parts, constant long& rows, uint group [[threadgroup_position_in_grid]],
                               uint groups [[threadgroups_per_grid]], uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged_terms[kStagedTerms];
  threadgroup float4 staged_weights[kStagedWeights];
  const uint count = uint(filters) * uint(channels);
  for (uint place = group * kProductThreads + lane; place < count; place += groups * kProductThreads) {
    float sum = 0.0f;
    for (uint part = 0; part < uint(parts); ++part) sum += partials[part * count + place];
    grad_weight[place] = sum;
  }
  const Tile tile = tile_of_thread(group, lane, uint(rows), uint(channels));
  const Weights weights = {weight, uint(channels), uint(filters), true};
  multiply_planes(grad, weights, grad_x, uint(samples), uint(area), tile, staged_terms, staged_weights);
}

// The weights' gradient is summed over runs of kRunPixels pixels of one sample, in blocks of kBlock × kBlock weights.
constant constexpr uint kRunPixels = 64, kBlock = 32;
// A channel's run is this many float4s, and one more of padding avoids bank conflicts.
constant constexpr uint kRunFours = kRunPixels / 4, kRunLine = kRunFours + 1;

// Copies a run of a block of channels to threadgroup memory, with zeros outside the sample. Its pixels change order.
inline void stage_run(device const float* sample, uint first_channel, uint channels, uint first_pixel, uint area,
                      uint lane, threadgroup float4* staged) {
  for (uint i = 0; i < kBlock * kRunFours / kProductThreads; ++i) {
    const uint line = lane / kRunFours + i * (kProductThreads / kRunFours), pixel = first_pixel + lane % kRunFours;
    device const float* first = sample + (min(first_channel + line, channels - 1) * area + min(pixel, area - 1));
    float4 values;
    for (uint p = 0; p < 4; ++p) values[p] = pixel + p * kRunFours < area ? first[p * kRunFours] : 0.0f;
    staged[line * kRunLine + lane % kRunFours] = values;
  }
}

// A threadgroup takes one block, and every `parts`-th run. Each of its four SIMD groups takes a quarter of each run,
// and each lane 4 filters × 8 channels. `partials` has the shape (parts, filters, channels).
kernel void pointwise_weight_gradient(device const float* x, device const float* grad, device float* partials,
                                      constant long& samples, constant long& channels, constant long& area,
                                      constant long& filters, constant long& parts,
                                      uint group [[threadgroup_position_in_grid]],
                                      uint lane [[thread_index_in_threadgroup]]) {
  threadgroup float4 staged[2 * kBlock * kRunLine];  // The gradient's run, and then the input's.
  const uint across = (uint(channels) + kBlock - 1) / kBlock, down = (uint(filters) + kBlock - 1) / kBlock;
  const uint first_channel = group % across * kBlock, first_filter = group / across % down * kBlock;
  const uint part = group / across / down, in_sample = (uint(area) + kRunPixels - 1) / kRunPixels;
  const uint quarter = lane / 32, own_filter = lane % 8, own_channel = lane % 32 / 8;
  float4 sums[8];  // Element f of sums[c] is for the filter own_filter + 8 f and the channel own_channel + 4 c.
  for (uint c = 0; c < 8; ++c) sums[c] = float4(0.0f);

  for (uint run = part; run < uint(samples) * in_sample; run += uint(parts)) {
    const uint start = run / in_sample * uint(area), pixel = run % in_sample * kRunPixels;
    stage_run(grad + start * uint(filters), first_filter, uint(filters), pixel, uint(area), lane, staged);
    stage_run(x + start * uint(channels), first_channel, uint(channels), pixel, uint(area), lane,
              staged + kBlock * kRunLine);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    threadgroup const float4* grads = staged + own_filter * kRunLine + quarter * (kRunFours / 4);
    threadgroup const float4* inputs = staged + (kBlock + own_channel) * kRunLine + quarter * (kRunFours / 4);
    for (uint at = 0; at < kRunFours / 4; ++at, ++grads, ++inputs) {
      float4 of_filter[4];
      for (uint f = 0; f < 4; ++f) of_filter[f] = grads[8 * f * kRunLine];
      for (uint c = 0; c < 8; ++c) {
        const float4 values = inputs[4 * c * kRunLine];
        for (uint p = 0; p < 4; ++p) {
          sums[c] += float4(of_filter[0][p], of_filter[1][p], of_filter[2][p], of_filter[3][p]) * values[p];
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Each SIMD group adds up the four quarters for two of each lane's channels.
  for (uint c = 0; c < 8; ++c) staged[c * kProductThreads + lane] = sums[c];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint c = 2 * quarter; c < 2 * quarter + 2; ++c) {
    float4 total = float4(0.0f);
    for (uint other = 0; other < 4; ++other) total += float4(staged[c * kProductThreads + 32 * other + lane % 32]);
    for (uint f = 0; f < 4; ++f) {
      const uint filter = first_filter + own_filter + 8 * f, channel = first_channel + own_channel + 4 * c;
      if (filter < uint(filters) && channel < uint(channels)) {
        partials[(part * uint(filters) + filter) * uint(channels) + channel] = total[f];
      }
    }
  }
}
