// For sparse counts: what each count above zero adds to the likelihood that a zero would have in its place.
// Needs sparse_counts.metal, count_term.metal and mapping_layout.metal.
//
// One kernel walks the counts by spot and another walks them by gene, so that no sum needs atomics and every run
// gives the same bits. Both look up a row of factors for each count. A *subgroup* of neighbouring lanes reads one row
// together, because a GPU is slow when each lane reads from another cache line.

constant constexpr uint kRowQuads = COLUMNS / 4;
constant constexpr uint kRowLanes = kRowQuads <= 12 ? 4 : kRowQuads <= 24 ? 8 : kRowQuads <= 48 ? 16 : 32;
constant constexpr uint kLaneQuads = (kRowQuads + kRowLanes - 1) / kRowLanes;

// One lane's share of a row of factors.
struct RowShare {
  float4 quads[kLaneQuads];
};

inline RowShare read_share(device const float4* factors, uint row, uint lane) {
  RowShare share;
#pragma unroll
  for (uint i = 0; i < kLaneQuads; ++i) {
    const uint quad = i * kRowLanes + lane % kRowLanes;
    share.quads[i] = float4(0.0f);
    if (quad < kRowQuads) share.quads[i] = factors[row * kRowQuads + quad];
  }
  return share;
}

// The dot product of two rows, in every lane of the subgroup.
inline float subgroup_dot(thread const RowShare& left, thread const RowShare& right) {
  float sum = 0.0f;
#pragma unroll
  for (uint i = 0; i < kLaneQuads; ++i) {
#pragma unroll
    for (int k = 0; k < 4; ++k) sum += left.quads[i][k] * right.quads[i][k];
  }
#pragma unroll
  for (ushort distance = 1; distance < kRowLanes; distance *= 2) sum += simd_shuffle_xor(sum, distance);
  return sum;
}

// A SIMD group takes one slot, and finishes the gradient in its factors. `grad_factors` holds the series' share on
// entry. The kernel adds the counts' share, and that of mapping_zeros from `zero_sums`: (spans, slot_count, COLUMNS).
kernel void mapping_nonzeros_by_spot(
    device const uint* layout, device const int* starts, device const uint* entries, device const int* slots,
    device const float4* spot_factors, device const float4* gene_factors, device const float* values,
    device const float4* zero_sums, device float4* grad_factors, constant long& is_wide, constant long& batch,
    constant long& slot_count, constant long& spans, uint id [[thread_position_in_grid]]) {
  const uint slot = id / 32, lane = id % 32;
  if (slot >= uint(slot_count) || slots[slot] < 0) return;
  const Layout at = read_layout(layout);
  device const float* inverse_roots = values + at.dispersion + uint(batch) * at.genes;
  const RowShare own = read_share(spot_factors, slot, lane);
  RowShare grad;
#pragma unroll
  for (uint i = 0; i < kLaneQuads; ++i) grad.quads[i] = float4(0.0f);

  // Each lane reads one count. Its subgroup then works through the counts of its lanes.
  const uint stop = uint(starts[slots[slot] + 1]);
  for (uint first = uint(starts[slots[slot]]); first < stop; first += 32) {
    uint2 entry = uint2(0u);
    if (first + lane < stop) entry = read_entry(entries, first + lane, is_wide != 0);
    const float own_count = float(entry.y), own_inverse = inverse_dispersion(inverse_roots[entry.x]);
#pragma unroll 4
    for (uint member = 0; member < kRowLanes; ++member) {
      const ushort source = ushort(lane - lane % kRowLanes + member);
      const RowShare gene = read_share(gene_factors, simd_shuffle(entry.x, source), lane);
      const float count = simd_shuffle(own_count, source);
      const float inverse = simd_shuffle(own_inverse, source);
      const float mean = subgroup_dot(own, gene) + kTinyMean;
      const float grad_mean = fast::divide(count, mean * (1.0f + mean * inverse));
#pragma unroll
      for (uint i = 0; i < kLaneQuads; ++i) grad.quads[i] += gene.quads[i] * grad_mean;
    }
  }

  for (uint span = lane / kRowLanes; span < uint(spans); span += 32 / kRowLanes) {
    const RowShare zeros = read_share(zero_sums, span * uint(slot_count) + slot, lane);
#pragma unroll
    for (uint i = 0; i < kLaneQuads; ++i) grad.quads[i] += zeros.quads[i];
  }
#pragma unroll
  for (uint i = 0; i < kLaneQuads; ++i) {
    float4 sum = grad.quads[i];
#pragma unroll
    for (ushort distance = kRowLanes; distance < 32; distance *= 2) {
#pragma unroll
      for (int k = 0; k < 4; ++k) sum[k] += simd_shuffle_xor(sum[k], distance);
    }
    const uint quad = i * kRowLanes + lane;
    if (lane < kRowLanes && quad < kRowQuads) {
      const float4 series = grad_factors[slot * kRowQuads + quad];
      grad_factors[slot * kRowQuads + quad] = series + sum;
    }
  }
}

// A SIMD group takes one gene in one block of rows, and adds to the gene's gradients and to its term of the ELBO.
//
// `genes` lists the genes with the most counts first, so that the longest work starts first. The counts of genes[i]
// lie from starts[i] to starts[i + 1]. `positions` tells, for each row of the block, whether and where it is in the
// minibatch.
kernel void mapping_nonzeros_by_gene(
    device const uint* layout, device const int* genes, device const int* starts, device const uint* entries,
    device const int* positions, device const float4* spot_factors, device const float4* gene_factors,
    device const float* values, device float* grad_logs, device float* terms, constant long& gene_count,
    constant long& is_wide, constant long& batch, constant long& first_position, constant long& slot_count,
    constant float& likelihood_scale, uint id [[thread_position_in_grid]]) {
  const uint lane = id % 32;
  if (id / 32 >= uint(gene_count)) return;
  const Layout at = read_layout(layout);
  const uint gene = uint(genes[id / 32]), in_batch = uint(batch) * at.genes + gene;
  const RowShare own = read_share(gene_factors, gene, lane);
  const float3 dispersion = dispersion_terms(values[at.dispersion + in_batch]);
  const float a = dispersion.x, background = values[at.background + in_batch];

  float3 grads = float3(0.0f);
  float value = 0.0f;
  const uint stop = uint(starts[id / 32 + 1]);
  uint next = uint(starts[id / 32]) + lane;
  while (simd_any(next < stop)) {
    // Each lane goes on to its next count that is in the minibatch. One that finds none keeps a count of zero.
    uint slot = 0;
    float count = 0.0f;
    for (; next < stop && count == 0.0f; next += 32) {
      const uint2 entry = read_entry(entries, next, is_wide != 0);
      const int found = positions[entry.x] - int(first_position);
      if (found >= 0 && found < int(slot_count)) {
        slot = uint(found);
        count = float(entry.y);
      }
    }
    float mean = 0.0f, detection = 0.0f;
#pragma unroll 4
    for (uint member = 0; member < kRowLanes; ++member) {
      const ushort subgroup = ushort(lane - lane % kRowLanes);
      const RowShare spot = read_share(spot_factors, simd_shuffle(slot, ushort(subgroup + member)), lane);
      const float product = subgroup_dot(own, spot);
      // The background's column is the third number of the row's last quad.
      const float factor = simd_shuffle(spot.quads[kLaneQuads - 1].z, ushort(subgroup + (kRowQuads - 1) % kRowLanes));
      if (lane % kRowLanes == member) {
        mean = product + kTinyMean;
        detection = factor;
      }
    }
    if (count > 0.0f) {
      const float3 term = log_probability(count, mean, dispersion);
      const MeanPart zero = mean_part_of_zero(mean, a);
      const float grad_log_mean = -count * a * zero.d_over_mean;
      const float grad_background = grad_log_mean * fast::divide(detection * background, mean);
      grads += float3(grad_log_mean - grad_background, grad_background, term.z + 2.0f * a * zero.log1p_minus_d);
      value += term.x - a * (zero.log1p_minus_d + zero.d);
    }
  }
  grads = simd_sums(grads) * likelihood_scale;
  value = simd_sum(value);
  if (lane == 0) {
    grad_logs[at.sensitivity + gene] += grads.x;
    grad_logs[at.background + in_batch] += grads.y;
    grad_logs[at.dispersion + in_batch] += grads.z;
    terms[gene] += likelihood_scale * value;
  }
}
