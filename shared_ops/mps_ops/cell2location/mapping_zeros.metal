// For sparse counts: the likelihood that a chunk of spots would have if all its counts were zero.
// Needs mapping_tiles.metal. mapping_nonzeros.metal corrects the other counts, and sparse_series.py has the method.
//
// A zero with mean m adds -a log(1 + m / a), which is about -m + m^2 / (2 a). That series can be summed over all
// spots from their factors' second moments. A Russian-roulette estimator of the remainder removes the bias.

// A thread for each slot and column writes the spots' factors. The last column is 1, so that the matrix of second
// moments also holds the plain sums. Padding gets zeros.
kernel void mapping_spot_factors(device const uint* layout, device const int* slots, device const float* values,
                                 device float* factors, constant long& slot_count,
                                 uint id [[thread_position_in_grid]]) {
  if (id / COLUMNS >= uint(slot_count)) return;
  const Layout at = read_layout(layout);
  const int spot = slots[id / COLUMNS];
  const uint column = id % COLUMNS;
  float factor = 0.0f;
  if (spot >= 0) {
    const float detection = values[at.detection + uint(spot)];
    if (column < at.types) factor = detection * values[at.abundance + uint(spot) * at.types + column];
    if (column == kBackgroundColumn) factor = detection;
    if (column == kLastColumn) factor = 1.0f;
  }
  factors[id] = factor;
}

// A thread for each gene and column writes the genes' factors in one batch. The last column is 0.
kernel void mapping_gene_factors(device const uint* layout, device const float* signatures, device const float* values,
                                 device float* factors, constant long& batch, uint id [[thread_position_in_grid]]) {
  const Layout at = read_layout(layout);
  const uint gene = id / COLUMNS;
  if (gene >= at.genes) return;
  factors[id] = id % COLUMNS == kBackgroundColumn ? values[at.background + uint(batch) * at.genes + gene]
                                                  : signatures[id] * values[at.sensitivity + gene];
}

// A thread takes one gene. It draws whether the gene is computed exactly, and adds the series to the gene's gradients
// and to its term.
//
// `moments` is the spots' factors times themselves, and `products` is the genes' factors times `moments`.
// `cube_weights` gives the bound on the sum of cubed means. The kernel writes the weight of the gene's exact terms,
// and replaces its row of `products` by what the series adds to a spot's gradient, for each unit of the spot's factors.
kernel void mapping_series(device const uint* layout, device const float4* gene_factors, device const float* moments,
                           device const float* cube_weights, device const float* values, device float4* products,
                           device float* exact_weights, device float* grad_logs, device float* terms,
                           constant long& batch, constant long& seed, constant float& largest_error,
                           constant float& min_probability, constant float& likelihood_scale,
                           uint gene [[thread_position_in_grid]]) {
  const Layout at = read_layout(layout);
  if (gene >= at.genes) return;
  const uint in_batch = uint(batch) * at.genes + gene;
  device const float4* factors = gene_factors + gene * (COLUMNS / 4);
  device float4* row = products + gene * (COLUMNS / 4);

  // The sums over spots of the mean, and of its square, each split into the cell types' share and the background's.
  float2 first = float2(0.0f), second = float2(0.0f);
  float cube_bound = 0.0f;
  for (uint q = 0; q < COLUMNS / 4; ++q) {
    const float4 factor = factors[q];
    const float4 product = row[q];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint column = 4 * q + i;
      const float f = factor[int(i)];
      const float2 share = column == kBackgroundColumn ? float2(0.0f, f) : float2(f, 0.0f);
      first += share * moments[kLastColumn * COLUMNS + column];
      second += share * product[int(i)];
      cube_bound += f * f * f * cube_weights[column];
    }
  }
  const float inverse = inverse_dispersion(values[at.dispersion + in_batch]);
  const float remainder_bound = 4.0f / 3.0f * cube_bound * inverse * inverse;
  const float probability = clamp(remainder_bound / largest_error, min_probability, 1.0f);
  const float uniform = float((uint(seed) + gene * 2654435769u) >> 8) * 0x1p-24f;
  const float exact_weight = uniform < probability ? 1.0f / probability : 0.0f;
  const float series_weight = 1.0f - exact_weight;
  exact_weights[gene] = exact_weight;

  const float weight = likelihood_scale * series_weight, curvature = (second.x + second.y) * inverse;
  grad_logs[at.sensitivity + gene] += weight * (second.x * inverse - first.x);
  grad_logs[at.background + in_batch] += weight * (second.y * inverse - first.y);
  grad_logs[at.dispersion + in_batch] += weight * curvature;
  terms[gene] += weight * (0.5f * curvature - (first.x + first.y));
  for (uint q = 0; q < COLUMNS / 4; ++q) {
    float4 scaled = factors[q];
    scaled *= series_weight * inverse;
    if (q == kLastColumn / 4) scaled.w = -series_weight;
    row[q] = scaled;
  }
}

// One threadgroup of kSumGroup threads lists the genes whose exact weight is not zero, in order, and counts them.
kernel void mapping_list_genes(device const float* exact_weights, device uint* listed, device uint* listed_count,
                               constant long& genes, uint id [[thread_index_in_threadgroup]]) {
  threadgroup uint counts[kSumGroup];
  const uint each = (uint(genes) + kSumGroup - 1) / kSumGroup, stop = min((id + 1) * each, uint(genes));
  uint count = 0;
  for (uint gene = id * each; gene < stop; ++gene) count += exact_weights[gene] != 0.0f ? 1 : 0;
  counts[id] = count;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint next = 0;
  for (uint i = 0; i < id; ++i) next += counts[i];
  for (uint gene = id * each; gene < stop; ++gene) {
    if (exact_weights[gene] != 0.0f) listed[next++] = gene;
  }
  if (id == kSumGroup - 1) listed_count[0] = next;
}

// The exact terms of the listed genes, as in mapping_likelihood. The spans take turns at the list's tiles, since
// the host does not know its length. The exact weights apply to `spot_sums` here, and to `gene_sums` later.
kernel void mapping_zeros(device const uint* layout, device const uint* listed, device const uint* listed_count,
                          device const float* exact_weights, device const int* slots, device const float* signatures,
                          device const float* values, device float* spot_sums, device float* gene_sums,
                          constant long& batch, uint2 position [[threadgroup_position_in_grid]],
                          uint2 grid [[threadgroups_per_grid]], uint id [[thread_index_in_threadgroup]]) {
  threadgroup float4 gene_factors[kTileGenes * LANES * kPartStride];
  // The gene's dispersion, background and exact weight.
  threadgroup float4 gene_terms[kTileGenes];
  threadgroup float sums[kSumsLength];

  const Layout at = read_layout(layout);
  const uint group_slot = position.x * kGroupSpots, batch_start = uint(batch) * at.genes, length = listed_count[0];
  if (slots[group_slot] < 0) return;
  TeamSpots own;
  load_spots(own, at, slots + group_slot, values, id);

  for (uint start = position.y * kTileGenes; start < length; start += grid.y * kTileGenes) {
    for (uint i = id; i < kTileGenes * LANES; i += kThreads) {
      const uint gene = start + i / LANES < length ? listed[start + i / LANES] : at.genes;
      stage_part(gene_factors + i * kPartStride, at, signatures, values, gene, i % LANES);
    }
    const uint tile_gene = kThreads - 1 - id;
    if (tile_gene < kTileGenes) {
      float4 terms = float4(1.0f, 0.0f, 0.0f, 0.0f);
      if (start + tile_gene < length) {
        const uint gene = listed[start + tile_gene];
        const float a = special::reciprocal(inverse_dispersion(values[at.dispersion + batch_start + gene]));
        terms = float4(a, values[at.background + batch_start + gene], exact_weights[gene], 0.0f);
      }
      gene_terms[tile_gene] = terms;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

#pragma unroll 1
    for (uint first = 0; first < kTileGenes; first += LANES) {
      const float4 terms = gene_terms[first + own.part];
      const float a = terms.x, background = terms.y, weighted_a = a * terms.z;
      threadgroup const float4* ring = gene_factors + first * LANES * kPartStride;
      float means[SPOTS], grad_means[SPOTS];
      ring_means(own, ring, background, means);

      float sum_d = 0.0f, sum_log1p_minus = 0.0f, grad_background = 0.0f;
#pragma unroll
      for (uint s = 0; s < SPOTS; ++s) {
        const MeanPart part = mean_part_of_zero(means[s], a);
        grad_means[s] = weighted_a * part.d_over_mean;
        sum_d += part.d;
        sum_log1p_minus += part.log1p_minus_d;
        grad_background += part.d_over_mean * own.detection[s];
      }
      own.log_likelihood += weighted_a * (sum_log1p_minus + sum_d);
      grad_background *= background;
      const float3 grads = float3(sum_d - grad_background, grad_background, -2.0f * sum_log1p_minus) * a;
      put_gene_sums(sums, first + own.part, own.team, grads);
      ring_gradients(own, ring, background, grad_means);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (id < 3 * kTileGenes && start + id % kTileGenes < length) {
      const uint gene = listed[start + id % kTileGenes];
      gene_sums[(position.x * 3 + id / kTileGenes) * at.genes + gene] = sum_over_teams(sums, id);
    }
  }
  store_spots(own, spot_sums + ulong(position.y * grid.x * kGroupSpots + group_slot) * COLUMNS);
}
