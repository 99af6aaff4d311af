// Greedy non-maximum suppression for a batch of images, each with `capacity` boxes. Needs bits.metal.
//
// 1. nms_list collects each image's candidates, in no fixed order.
// 2. nms_rank sorts them by score.
// 3. nms_sweep goes through them in that order, and keeps each one that overlaps no box kept before it.
//
// The last two handle `span` candidates of each image, starting at `first`, so that the host can keep launches short.
// `candidate_counts` and `kept_counts` have one entry per image, and start at zero. The other buffers have one entry
// per box, or four for `boxes`: left, top, right and bottom. Stored indices count from the image's first box.
//
// Without fused multiply-adds, each IoU equals that of the CPU bit for bit.
#pragma METAL fp contract(off)

// The number of candidates that nms_sweep decides together, which is also the size of its threadgroup.
constant constexpr uint kTile = 256;

struct Box {
  float left, top, right, bottom;
  int label;
};

inline Box load_box(device const float* boxes, device const int* labels, uint i) {
  return {boxes[4 * i], boxes[4 * i + 1], boxes[4 * i + 2], boxes[4 * i + 3], labels[i]};
}

// A tile in threadgroup memory stores all left edges, then all top edges, and so on.
inline Box read_tile(threadgroup const float* corners, threadgroup const int* labels, uint i) {
  return {corners[i], corners[kTile + i], corners[2 * kTile + i], corners[3 * kTile + i], labels[i]};
}

inline void write_tile(threadgroup float* corners, threadgroup int* labels, uint i, Box box) {
  corners[i] = box.left;
  corners[kTile + i] = box.top;
  corners[2 * kTile + i] = box.right;
  corners[3 * kTile + i] = box.bottom;
  labels[i] = box.label;
}

inline float area(Box box) { return (box.right - box.left) * (box.bottom - box.top); }

// Whether two boxes have the same label and an IoU above the threshold.
inline bool overlaps(Box a, Box b, float threshold) {
  if (a.label != b.label) return false;
  const float width = min(a.right, b.right) - max(a.left, b.left), height = min(a.bottom, b.bottom) - max(a.top, b.top);
  // The threshold is not negative, so boxes that do not meet need no division.
  if (!(width > 0.0f && height > 0.0f)) return false;
  return precise::divide(width * height, area(a) + area(b) - width * height) > threshold;
}

// One thread per box of the batch. A candidate appends its index and its score's sort key to its image's list.
// The order of that list varies from run to run. The ranks do not, because equal scores are ordered by index.
kernel void nms_list(device const float* scores, device const bool* is_candidate, device atomic_uint* candidate_counts,
                     device uint* keys, device uint* candidates, constant long& capacity, constant long& total,
                     uint id [[thread_position_in_grid]]) {
  if (id >= uint(total) || !is_candidate[id]) return;
  const uint image = id / uint(capacity), base = image * uint(capacity);
  const uint position = base + atomic_fetch_add_explicit(candidate_counts + image, 1u, memory_order_relaxed);
  keys[position] = to_key(scores[id]);
  candidates[position] = id - base;
}

// `span` threads per image, one for each candidate. A candidate's rank is the number of those that beat it.
kernel void nms_rank(device const uint* candidate_counts, device const uint* keys, device const uint* candidates,
                     device uint* ranked, constant long& capacity, constant long& images,
                     constant long& first, constant long& span, uint id [[thread_position_in_grid]]) {
  const uint image = id / uint(span), position = uint(first) + id % uint(span);
  if (image >= uint(images)) return;
  const uint count = candidate_counts[image], base = image * uint(capacity);
  if (position >= count) return;
  const uint key = keys[base + position], index = candidates[base + position];
  uint rank = 0;
  for (uint other = base; other < base + count; ++other) {
    const uint other_key = keys[other], other_index = candidates[other];
    rank += other_key > key || (other_key == key && other_index < index) ? 1u : 0u;
  }
  ranked[base + rank] = index;
}

// One threadgroup per image. It takes the ranked candidates a tile at a time, one for each thread, and appends the
// indices of the survivors to `kept`.
kernel void nms_sweep(device const float* boxes, device const int* labels, device const uint* candidate_counts,
                      device const uint* ranked, device uint* kept, device uint* kept_counts,
                      constant float& threshold, constant long& capacity, constant long& first, constant long& span,
                      uint image [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]], uint simd_index [[simdgroup_index_in_threadgroup]]) {
  threadgroup float corners[4 * kTile];
  threadgroup int tile_labels[kTile];
  threadgroup uint survivor_masks[kTile / 32];  // For each SIMD group, one bit per lane.
  const uint base = image * uint(capacity), end = min(candidate_counts[image], uint(first + span));
  uint n_kept = kept_counts[image];

  for (uint start = uint(first); start < end; start += kTile) {
    // A thread past the end has no candidate, but must still reach every barrier.
    bool alive = start + tid < end;
    const uint index = ranked[base + min(start + tid, end - 1)];
    const Box box = load_box(boxes, labels, base + index);

    // Compare with the boxes kept from earlier tiles, which pass through threadgroup memory.
    for (uint earlier = 0; earlier < n_kept; earlier += kTile) {
      const uint size = min(n_kept - earlier, uint(kTile));
      if (tid < size) write_tile(corners, tile_labels, tid, load_box(boxes, labels, base + kept[base + earlier + tid]));
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (uint i = 0; i < size && alive; ++i) alive = !overlaps(read_tile(corners, tile_labels, i), box, threshold);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    // Record which stronger candidates of the same SIMD group overlap this one, with one bit per lane.
    write_tile(corners, tile_labels, tid, box);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint suppressors = 0;
    for (uint i = 0; i < lane && alive; ++i) {
      if (overlaps(read_tile(corners, tile_labels, 32 * simd_index + i), box, threshold)) suppressors |= 1u << i;
    }

    // The SIMD groups take turns to decide their 32 candidates, starting with the strongest.
    for (uint turn = 0; turn < kTile / 32 && start + 32 * turn < end; ++turn) {
      if (simd_index == turn) {
        // A lane is live if none of its suppressors is. After n passes the first n lanes are final, and a pass that
        // changes nothing shows that all are.
        uint live = votes(alive);
        for (uint pass = 0; pass < 32; ++pass) {
          const uint next = votes(alive && (suppressors & live) == 0);
          if (next == live) break;
          live = next;
        }
        const uint lower_lanes = (1u << lane) - 1u;
        if ((live >> lane & 1u) != 0) kept[base + n_kept + popcount(live & lower_lanes)] = index;
        if (lane == 0) survivor_masks[turn] = live;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const uint live = survivor_masks[turn];
      n_kept += popcount(live);
      // The later SIMD groups compare with each of this turn's survivors, taking the lowest set bit each time.
      for (uint rest = live; rest != 0 && simd_index > turn && alive; rest &= rest - 1u) {
        alive = !overlaps(read_tile(corners, tile_labels, 32 * turn + ctz(rest)), box, threshold);
      }
    }
    // The next tile reads what this one wrote to `kept`.
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
  }
  // If there was no tile, there was no barrier either, and other threads may still be reading the count.
  if (tid == 0 && uint(first) < end) kept_counts[image] = n_kept;
}
