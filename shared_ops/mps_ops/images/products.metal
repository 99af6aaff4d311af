// The matrix product within a convolution: each filter's weights times each pixel's terms. It needs epilogue.metal.
//
// The pixels of all samples are numbered in one sequence. A threadgroup takes a tile of pixels and filters. Its threads
// stand in `rows` rows (2, 4 or 8), and each sums kPixels pixels for its row's kFilters filters in its registers.
// They load the operands together, `depth` terms at a time, and share them through threadgroup memory.

constant constexpr uint kProductThreads = 128, kPixels = 4, kFilters = 8;
constant constexpr uint kMaxTileFilters = 8 * kFilters;
// The float4s of threadgroup memory for the terms and for the weights, in the shapes that need the most of each.
constant constexpr uint kStagedTerms = 64 * 5, kStagedWeights = 16 * 17;

// A thread's place in its tile. Its pixels lie `slots` apart, so that neighbouring threads touch neighbouring memory.
struct Tile { uint lane, rows, slots, row, slot, first_filter, first_pixel; };

// Neighbouring groups take the same pixels for other filters, and so find their input in the cache.
inline Tile tile_of_thread(uint group, uint lane, uint rows, uint filters) {
  const uint slot_bits = ctz(kProductThreads) - ctz(rows), slots = 1u << slot_bits, slot = lane & (slots - 1);
  const uint blocks = (filters + rows * kFilters - 1) >> ctz(rows * kFilters);
  const uint first_filter = group % blocks * rows * kFilters, first_pixel = group / blocks * kPixels * slots + slot;
  return {lane, rows, slots, lane >> slot_bits, slot, first_filter, first_pixel};
}

// The sample of each of a thread's pixels, and its place in the plane. Indices past the end are clamped.
struct Pixels {
  uint4 sample, place;
  uint count;  // How many of them lie inside the batch.
};

inline Pixels pixels_of_thread(Tile tile, uint samples, uint area) {
  Pixels own;
  own.count = 0;
  for (uint p = 0; p < kPixels; ++p) {
    const uint pixel = tile.first_pixel + p * tile.slots, last = samples * area - 1;
    own.count += pixel <= last ? 1u : 0u;
    own.sample[p] = min(pixel, last) / area;
    own.place[p] = min(pixel, last) % area;
  }
  return own;
}

// A matrix of shape (filters, terms), or with `transposed` of shape (terms, filters).
struct Weights {
  device const float* values;
  uint filters, terms;
  bool transposed;
};

// A thread's share of the weights that its tile loads in each round: one term of four consecutive filters.
struct Share {
  uint4 filters;  // Where each filter starts. Indices past the end are clamped.
  uint term, place;
  bool is_real;
};

// A round has depth × depth shares. Neighbouring threads take those that are neighbours in memory.
inline Share share_of_weights(Weights weights, uint first_filter, uint number, uint depth) {
  const uint major = number >> ctz(depth), minor = number & (depth - 1);
  const uint four = weights.transposed ? minor : major, term = weights.transposed ? major : minor;
  const uint4 filters = min(uint4(0u, 1u, 2u, 3u) + (first_filter + 4 * four), weights.filters - 1);
  return {filters * (weights.transposed ? 1u : weights.terms), term, four * (depth + 1) + term, major < depth};
}

inline float4 load_weights(Weights weights, Share share, uint first_term) {
  const uint offset = min(first_term + share.term, weights.terms - 1) * (weights.transposed ? weights.filters : 1u);
  float4 four;
  for (uint f = 0; f < 4; ++f) four[f] = float(weights.values[share.filters[f] + offset]);
  return four;
}

// The terms of a 1 × 1 convolution, which are the channels of a thread's own pixels.
struct Channels {
  device const float* x;
  uint4 first;
  uint area;
};

inline float4 load_term(Channels input, uint channel) {
  float4 values;
  for (uint p = 0; p < kPixels; ++p) values[p] = float(input.x[input.first[p] + channel * input.area]);
  return values;
}

struct Sums { float4 of_filter[kFilters]; };

// Returns the sums of a thread's pixels. `load_term(input, term)` must give one term of each of them.
template <class Input>
inline Sums multiply(Input input, Weights weights, Tile tile, threadgroup float4* staged_terms,
                     threadgroup float4* staged_weights) {
  // Each slot, and each four filters, have a line of `depth` terms. One float4 of padding avoids bank conflicts.
  const uint depth = 2 * tile.rows, line = depth + 1;
  threadgroup float4* own_terms = staged_terms + tile.slot * line;
  Share shares[2];
  for (uint i = 0; i < 2; ++i) {
    shares[i] = share_of_weights(weights, tile.first_filter, tile.lane + i * kProductThreads, depth);
  }

  Sums sums;
  for (uint f = 0; f < kFilters; ++f) sums.of_filter[f] = float4(0.0f);
  // A round loads the next terms before it multiplies the last ones, so that the wait for memory is hidden.
  float4 next_terms[2] = {float4(0.0f), float4(0.0f)}, next_weights[2] = {float4(0.0f), float4(0.0f)};
  for (uint first = 0; first < weights.terms + depth; first += depth) {
    const uint own_term = first + 2 * tile.row;
    if (first < weights.terms) {
      // A compiler would leave a loop over long terms rolled, and then keep their array out of the registers.
      next_terms[0] = load_term(input, min(own_term, weights.terms - 1));
      next_terms[1] = load_term(input, min(own_term + 1, weights.terms - 1));
      for (uint i = 0; i < 2; ++i) {
        if (shares[i].is_real) next_weights[i] = load_weights(weights, shares[i], first);
      }
    }
    threadgroup const float4* terms = own_terms;
    threadgroup const float4* low = staged_weights + 2 * tile.row * line;
    threadgroup const float4* high = low + line;
    for (uint left = first ? depth : 0u; left; left -= 4, terms += 4, low += 4, high += 4) {
      for (int i = 0; i < 4; ++i) {
        const float4 values = terms[i], of_low = low[i], of_high = high[i];
        for (uint f = 0; f < 4; ++f) {
          sums.of_filter[f] += values * of_low[f];
          sums.of_filter[4 + f] += values * of_high[f];
        }
      }
    }
    if (first >= weights.terms) break;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = 0; i < 2; ++i) {
      // The terms beyond the last are zeros.
      if (own_term + i >= weights.terms) next_terms[i] = float4(0.0f);
      own_terms[2 * tile.row + i] = next_terms[i];
      if (shares[i].is_real) staged_weights[shares[i].place] = next_weights[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  return sums;
}

// Writes a thread's sums. `first` has the places of its pixels in the first of its filters, of which `count` exist.
inline void write_sums(Sums sums, Pixels own, device float* out, uint4 first, uint area, int count) {
  // Nearly all threads have a full tile, which needs no bounds checks.
  if (own.count == kPixels && count >= int(kFilters)) {
    for (uint i = 0; i < kFilters * kPixels; ++i) {
      out[first[i % kPixels] + i / kPixels * area] = Stored(sums.of_filter[i / kPixels][i % kPixels]);
    }
    return;
  }
  for (uint f = 0; f < kFilters; ++f) {
    for (uint p = 0; p < kPixels; ++p) {
      if (int(f) < count && p < own.count) out[first[p] + f * area] = Stored(sums.of_filter[f][p]);
    }
  }
}
