// The priors of each spot's own sites. Needs gamma_term.metal and mapping_layout.metal.
//
// A spot's abundances have a gamma prior whose mean is a matrix product: the spot's loadings on some groups of cell
// types, times the groups' composition. torch multiplies before, between and after these kernels.

// The places in `priors`. A rate is a gamma prior's concentration for each unit of its mean. From kDetection on, there
// is the concentration of detection in each batch.
constant constexpr uint kCellsRate = 0, kGroupsMean = 1, kAbundanceRate = 2, kDetection = 3;

// This many neighbouring lanes share one spot.
constant constexpr uint kSpotLanes = 8;

inline float sum_over_spot(float value) {
#pragma unroll
  for (ushort distance = 1; distance < kSpotLanes; distance *= 2) value += simd_shuffle_xor(value, distance);
  return value;
}

// The spot's slot in the minibatch, or -1. A spot that has none gets a gradient and a weight of zero.
inline int slot_of(uint spot, Layout at, device const int* positions, long first_position, long slot_count) {
  const int slot = spot < at.spots ? positions[spot] - int(first_position) : -1;
  return slot >= 0 && slot < int(slot_count) ? slot : -1;
}

// Sets the gradients of the abundances and the detection, from their priors and from the likelihood's `spot_sums`,
// which has shape (spans, slot_count, COLUMNS). It replaces each prior mean in `means` by the gradient in that mean.
kernel void mapping_abundances(
    device const uint* layout, device const float* priors, device const int* positions, device const int* batches,
    device const float* logs, device const float* values, device const float* neg_log_q, device const float* spot_sums,
    device float* means, device float* grad_logs, device float* weights, device float* detection_mean_grads,
    device float* terms, constant long& first_position, constant long& slot_count, constant long& spans,
    constant float& likelihood_scale, uint id [[thread_position_in_grid]]) {
  const Layout at = read_layout(layout);
  const uint spot = id / kSpotLanes, lane = id % kSpotLanes, y = at.detection + spot;
  const int slot = slot_of(spot, at, positions, first_position, slot_count);
  const bool exists = spot < at.spots, is_used = slot >= 0;
  const float weight = is_used ? likelihood_scale : 0.0f, detection = is_used ? values[y] : 0.0f;
  device const float* sums = spot_sums + ulong(max(slot, 0)) * COLUMNS;
  const ulong span_step = ulong(slot_count) * COLUMNS;

  float elbo = 0.0f, grad_detection = 0.0f;
  for (uint type = lane; exists && type < at.types; type += kSpotLanes) {
    const uint element = spot * at.types + type, w = at.abundance + element;
    float grad = 0.0f, grad_mean = 0.0f;
    if (is_used) {
      for (uint span = 0; span < uint(spans); ++span) grad += sums[span * span_step + type];
      grad *= detection * values[w];
      grad_detection += grad;
      const float mean = means[element];
      const GammaTerm term = gamma_term(priors[kAbundanceRate] * mean, logs[w] - precise::log(mean));
      elbo += term.density + neg_log_q[w];
      grad += term.grad_log_value;
      grad_mean = fast::divide(term.grad_log_concentration - term.grad_log_value, mean);
    }
    grad_logs[w] = weight * grad;
    weights[w] = weight;
    means[element] = weight * grad_mean;
  }
  for (uint span = lane; is_used && span < uint(spans); span += kSpotLanes) {
    grad_detection += detection * sums[span * span_step + kBackgroundColumn];
    elbo += sums[span * span_step + kLastColumn];
  }
  grad_detection = sum_over_spot(grad_detection);
  elbo = sum_over_spot(elbo);
  if (lane != 0 || !exists) return;

  float prior_grad = 0.0f;
  if (is_used) {
    const uint batch = uint(batches[spot]);
    const GammaTerm term = gamma_term(priors[kDetection + batch], logs[y] - logs[at.detection_mean + batch]);
    elbo += term.density + neg_log_q[y];
    prior_grad = term.grad_log_value;
  }
  grad_logs[y] = weight * (grad_detection + prior_grad);
  weights[y] = weight;
  detection_mean_grads[spot] = -weight * prior_grad;
  terms[spot] = weight * elbo;
}

// Sets the gradients of the loadings, and of the two sites on which their prior depends: a spot's number of cells
// and its number of groups. `grad_loadings`, of shape (spots, groups), is the gradient in the loadings
// themselves that came through the abundances' means. `expected_cells` is the prior mean of each spot's cells.
kernel void mapping_loadings(device const uint* layout, device const float* priors,
                             device const float* expected_cells, device const int* positions,
                             device const float* logs, device const float* values, device const float* neg_log_q,
                             device const float* grad_loadings, device float* grad_logs, device float* weights,
                             device float* terms, constant long& first_position, constant long& slot_count,
                             constant float& likelihood_scale, uint id [[thread_position_in_grid]]) {
  const Layout at = read_layout(layout);
  const uint spot = id / kSpotLanes, lane = id % kSpotLanes;
  const bool exists = spot < at.spots, is_used = slot_of(spot, at, positions, first_position, slot_count) >= 0;
  const float weight = is_used ? likelihood_scale : 0.0f;
  const float concentration = is_used ? values[at.groups_per_spot + spot] / float(at.groups) : 1.0f;
  const float log_mean = is_used ? logs[at.cells + spot] - precise::log(float(at.groups)) : 0.0f;

  float elbo = 0.0f, grad_cells = 0.0f, grad_groups = 0.0f;
  for (uint group = lane; exists && group < at.groups; group += kSpotLanes) {
    const uint z = at.loadings + spot * at.groups + group;
    float grad = 0.0f;
    if (is_used) {
      const GammaTerm term = gamma_term(concentration, logs[z] - log_mean);
      elbo += term.density + neg_log_q[z];
      grad = grad_loadings[spot * at.groups + group] * values[z] + weight * term.grad_log_value;
      grad_cells -= term.grad_log_value;
      grad_groups += term.grad_log_concentration;
    }
    grad_logs[z] = grad;
    weights[z] = weight;
  }
  grad_cells = sum_over_spot(grad_cells);
  grad_groups = sum_over_spot(grad_groups);

  // Lane 0 takes the number of cells, and lane 1 the number of groups.
  if (exists && lane < 2) {
    const uint parent = (lane == 0 ? at.cells : at.groups_per_spot) + spot;
    float grad = lane == 0 ? grad_cells : grad_groups;
    if (is_used) {
      const float mean = lane == 0 ? expected_cells[spot] : priors[kGroupsMean];
      const float rate = lane == 0 ? priors[kCellsRate] : 1.0f;
      const GammaTerm term = gamma_term(rate * mean, logs[parent] - precise::log(mean));
      elbo += term.density + neg_log_q[parent];
      grad += term.grad_log_value;
    }
    grad_logs[parent] = weight * grad;
    weights[parent] = weight;
  }
  elbo = sum_over_spot(elbo);
  if (exists && lane == 0) terms[spot] += weight * elbo;
}

// A threadgroup takes one batch, and adds its spots' shares to the gradient of the batch's mean detection.
kernel void mapping_detection_mean(device const uint* layout, device const int* batches, device const float* shares,
                                   device float* grad_logs, uint batch [[threadgroup_position_in_grid]],
                                   uint id [[thread_index_in_threadgroup]]) {
  threadgroup float partial[kSumGroup / 32];
  const Layout at = read_layout(layout);
  float sum = 0.0f;
#pragma unroll 8
  for (uint spot = id; spot < at.spots; spot += kSumGroup) {
    const float share = shares[spot];
    sum += uint(batches[spot]) == batch ? share : 0.0f;
  }
  sum = group_sum(sum, partial, id);
  if (id == 0) grad_logs[at.detection_mean + batch] += sum;
}
