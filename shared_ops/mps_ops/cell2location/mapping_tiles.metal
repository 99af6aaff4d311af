// The likelihood's two matrix products, a tile of genes at a time. Needs count_term.metal and mapping_layout.metal,
// which defines the *factors* of spots and genes. A batch is a slide, and a slot holds a spot's index or, as padding,
// -1. docs/development.md has a glossary, and the macros come from `Tiling` in mapping_tiles.py.
//
// One product gives the means of some spots, and the other turns the derivatives in those means into the gradient
// of the spots' factors. No mean is ever stored: a thread keeps its spots' factors and their gradient in registers.
//
// So that hundreds of cell types fit there, a *team* of LANES lanes shares SPOTS spots, and each lane holds only its
// own *part* of the types. The team takes LANES genes at a time, and passes their partial means around a ring, one hop
// at a time. After one lap, each lane has the whole means of a different gene, and computes that gene's terms. A second
// lap takes the derivatives back to all lanes. Each number read from threadgroup memory serves SPOTS products.

constant constexpr uint kThreads = 128, kTileGenes = TILE_GENES;
constant constexpr uint kTeams = kThreads / LANES, kTeamsPerSimd = 32 / LANES, kGroupSpots = kTeams * SPOTS;
constant constexpr uint kPartTypes = (kMaxTypes + LANES - 1) / LANES, kPartQuads = (kPartTypes + 3) / 4;
// An odd distance between the staged parts keeps a team's lanes on different banks of threadgroup memory.
constant constexpr uint kPartStride = kPartQuads | 1;

// What a thread keeps in registers. The lanes of a team lie kTeamsPerSimd apart, so that neighbouring lanes hold the
// same part and read the same genes' factors, which threadgroup memory then broadcasts.
struct TeamSpots {
  uint team, part;
  ushort next_lane;
  float factors[SPOTS][kPartTypes], grad_factors[SPOTS][kPartTypes];
  // Detection scales all factors above, and is itself the background's factor. The gradient is only that of this role.
  float detection[SPOTS], grad_detection[SPOTS];
  float log_likelihood;
};

// Loads the factors of the team's spots. `slots` starts at the threadgroup's first slot.
inline void load_spots(thread TeamSpots& own, Layout at, device const int* slots, device const float* values, uint id) {
  own.team = id / 32 * kTeamsPerSimd + id % kTeamsPerSimd;
  own.part = id % 32 / kTeamsPerSimd;
  own.next_lane = ushort((id + kTeamsPerSimd) % 32);
  own.log_likelihood = 0.0f;
#pragma unroll
  for (uint s = 0; s < SPOTS; ++s) {
    const int spot = slots[own.team * SPOTS + s];
    own.detection[s] = spot < 0 ? 0.0f : values[at.detection + uint(spot)];
    own.grad_detection[s] = 0.0f;
#pragma unroll
    for (uint k = 0; k < kPartTypes; ++k) {
      const uint type = own.part * kPartTypes + k;
      const bool exists = spot >= 0 && type < at.types;
      own.factors[s][k] = exists ? own.detection[s] * values[at.abundance + uint(spot) * at.types + type] : 0.0f;
      own.grad_factors[s][k] = 0.0f;
    }
  }
}

// Copies one part of one gene's factors to threadgroup memory. A gene that does not exist gets zeros.
inline void stage_part(threadgroup float4* staged, Layout at, device const float* signatures,
                       device const float* values, uint gene, uint part) {
  const float sensitivity = gene < at.genes ? values[at.sensitivity + gene] : 0.0f;
  device const float* signature = signatures + min(gene, at.genes - 1) * COLUMNS + part * kPartTypes;
#pragma unroll
  for (uint q = 0; q < kPartQuads; ++q) {
    float4 quad = float4(0.0f);
#pragma unroll
    for (uint k = 4 * q; k < 4 * q + 4; ++k) {
      if (k < kPartTypes && part * kPartTypes + k < kMaxTypes) quad[int(k % 4)] = signature[k];
    }
    staged[q] = quad * sensitivity;
  }
}

// A tile is laid out as [gene][part]. At each hop, a lane works on its own part of gene (part + hop) % LANES.
inline threadgroup const float4* part_at_hop(threadgroup const float4* tile, uint part, uint hop) {
  return tile + ((part + hop) % LANES * LANES + part) * kPartStride;
}

// The first lap of the ring, over the LANES genes that start at `tile`. It gives the means of gene `own.part`.
inline void ring_means(thread const TeamSpots& own, threadgroup const float4* tile, float background,
                       thread float* means) {
#pragma unroll
  for (uint s = 0; s < SPOTS; ++s) means[s] = kTinyMean;
#pragma unroll
  for (uint hop = 1; hop <= LANES; ++hop) {
    threadgroup const float4* part = part_at_hop(tile, own.part, hop);
#pragma unroll
    for (uint q = 0; q < kPartQuads; ++q) {
      const float4 quad = part[q];
#pragma unroll
      for (uint k = 4 * q; k < min(4 * q + 4, kPartTypes); ++k) {
#pragma unroll
        for (uint s = 0; s < SPOTS; ++s) means[s] += own.factors[s][k] * quad[int(k % 4)];
      }
    }
#pragma unroll
    for (uint s = 0; s < SPOTS; ++s) {
      if (hop < LANES) means[s] = simd_shuffle(means[s], own.next_lane);
      else means[s] += own.detection[s] * background;
    }
  }
}

// The second lap adds the derivatives in those means to the gradient of the spots' factors. It uses them up.
inline void ring_gradients(thread TeamSpots& own, threadgroup const float4* tile, float background,
                           thread float* grad_means) {
  // Without this, a compiler keeps all the genes' factors from the first lap, in more registers than an M1 has.
  simdgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
  for (uint hop = 0; hop < LANES; ++hop) {
#pragma unroll
    for (uint s = 0; s < SPOTS; ++s) {
      if (hop == 0) own.grad_detection[s] += grad_means[s] * background;
      else grad_means[s] = simd_shuffle(grad_means[s], own.next_lane);
    }
    threadgroup const float4* part = part_at_hop(tile, own.part, hop);
#pragma unroll
    for (uint q = 0; q < kPartQuads; ++q) {
      const float4 quad = part[q];
#pragma unroll
      for (uint k = 4 * q; k < min(4 * q + 4, kPartTypes); ++k) {
#pragma unroll
        for (uint s = 0; s < SPOTS; ++s) own.grad_factors[s][k] += grad_means[s] * quad[int(k % 4)];
      }
    }
  }
}

// Each gene of a tile has three rows of sums in threadgroup memory, with a column for each team: the gradients in
// the logarithms of its three *sites*, which are 0 its sensitivity, 1 its background and 2 its 1 / sqrt(dispersion).
// Four spare columns put successive genes, which a team writes at once, on different banks and keep rows aligned.
constant constexpr uint kSumsStride = kTeams + 4, kSumsLength = 3 * kTileGenes * kSumsStride;

inline void put_gene_sums(threadgroup float* sums, uint tile_gene, uint team, float3 grads) {
  threadgroup float* first = sums + tile_gene * kSumsStride + team;
#pragma unroll
  for (uint site = 0; site < 3; ++site) first[site * kTileGenes * kSumsStride] = grads[int(site)];
}

// Adds up one of those rows, which is that of site `row / kTileGenes`.
inline float sum_over_teams(threadgroup const float* sums, uint row) {
  threadgroup const float* teams = sums + row * kSumsStride;
  float sum = 0.0f;
#pragma unroll
  for (uint team = 0; team < kTeams; ++team) sum += teams[team];
  return sum;
}

inline float sum_over_parts(float value) {
#pragma unroll
  for (ushort distance = kTeamsPerSimd; distance < 32; distance *= 2) value += simd_shuffle_xor(value, distance);
  return value;
}

// Writes a row of COLUMNS sums for each slot of the threadgroup. A team's first spot gets all its log-likelihood.
inline void store_spots(thread const TeamSpots& own, device float* spot_sums) {
  const float log_likelihood = sum_over_parts(own.log_likelihood);
#pragma unroll
  for (uint s = 0; s < SPOTS; ++s) {
    device float* row = spot_sums + (own.team * SPOTS + s) * COLUMNS;
    const float grad_detection = sum_over_parts(own.grad_detection[s]);
#pragma unroll
    for (uint k = 0; k < kPartTypes; ++k) {
      if (own.part * kPartTypes + k < kMaxTypes) row[own.part * kPartTypes + k] = own.grad_factors[s][k];
    }
    if (own.part == 0) {
      row[kBackgroundColumn] = grad_detection;
      row[kLastColumn] = s == 0 ? log_likelihood : 0.0f;
    }
  }
}

constant constexpr uint kGroupsAhead = 8;

// Adds the threadgroups' `gene_sums`, of shape (groups, 3, genes), to the gradient. A thread takes one site of one
// gene. A gene's weight is 1 for dense counts, and its Russian-roulette weight for sparse ones. The sums of a gene
// whose weight is zero were never written, and nor were those of a group of padding.
kernel void mapping_gene_sums(device const uint* layout, device const int* slots, device const int* spot_batches,
                              device const float* gene_sums, device const float* gene_weights,
                              device float* grad_logs, constant long& groups, constant float& likelihood_scale,
                              uint id [[thread_position_in_grid]]) {
  const Layout at = read_layout(layout);
  const uint site = id / at.genes, gene = id % at.genes;
  if (site >= 3 || gene_weights[gene] == 0.0f) return;
  const float weight = likelihood_scale * gene_weights[gene];
  device float* out = grad_logs + (site == 0 ? at.sensitivity : site == 1 ? at.background : at.dispersion) + gene;
  // All batches share a gene's sensitivity, and each has its own background and dispersion.
  const uint batch_step = site == 0 ? 0 : at.genes;
  uint batch = 0;
  float sum = 0.0f;
  // Loading several groups before using any lets their waits for memory overlap.
  for (uint first = 0; first < uint(groups); first += kGroupsAhead) {
    int batches[kGroupsAhead];
    float sums[kGroupsAhead];
#pragma unroll
    for (uint i = 0; i < kGroupsAhead; ++i) {
      const int spot = first + i < uint(groups) ? slots[(first + i) * kGroupSpots] : -1;
      batches[i] = spot < 0 ? -1 : spot_batches[spot];
      sums[i] = spot < 0 ? 0.0f : gene_sums[(first + i) * 3 * at.genes + id];
    }
#pragma unroll
    for (uint i = 0; i < kGroupsAhead; ++i) {
      if (batches[i] >= 0 && uint(batches[i]) != batch) {
        out[batch * batch_step] += weight * sum;
        batch = uint(batches[i]);
        sum = 0.0f;
      }
      sum += sums[i];
    }
  }
  out[batch * batch_step] += weight * sum;
}
