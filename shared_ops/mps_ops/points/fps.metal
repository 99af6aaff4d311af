// Farthest point sampling, with one threadgroup for each cloud. It follows clouds.metal.
//
// Each point has a key: that of its distance to the nearest sample so far (see distance_key), or kTaken once it is a
// sample itself. A step lowers the keys by the latest sample, and then takes the point with the largest key.
//
// In every kernel, `lane` is the thread's place in its SIMD group of 32, `simd` is that group's place in the
// threadgroup, and `simds` is the number of SIMD groups, at most 8.

constant constexpr int kTaken = -1;
constant constexpr int kInfinity = 0x7f800000;  // the key of a point before the first sample
constant constexpr uint kBlock = 128;           // must equal _BLOCK_SIZE in fps.py

// `start` is the index of the first sample within the cloud. For the other fields, see _CloudPlan in fps.py.
struct Cloud { uint first_point, size, first_sample, samples, first_block, start; };

// Reads this threadgroup's row of the table. The row's last entry picks a number in [0, 1) from `random`.
inline Cloud read_cloud(device const int* table, device const float* random, uint group) {
  device const int* row = table + group * 6;
  const uint size = uint(row[1]);
  const uint start = min(uint(random[row[5]] * float(size)), size - 1);
  return {uint(row[0]), size, uint(row[2]), uint(row[3]), uint(row[4]), start};
}

// A point that may become the next sample.
struct Candidate { int key; uint index; };

// Returns the candidate with the larger key. A tie goes to the lower index.
inline Candidate farther(Candidate a, Candidate b) {
  return b.key > a.key || (b.key == a.key && b.index < a.index) ? b : a;
}

// Gives every lane the farthest candidate of the SIMD group.
inline Candidate simd_farthest(Candidate mine) {
  const int key = simd_max(mine.key);
  return {key, simd_min(mine.key == key ? mine.index : UINT_MAX)};
}

// Gives every thread the index of the farthest candidate of the threadgroup.
// Each half of `shared` holds 8 keys and 8 indices. Steps use the halves in turn, so one barrier a step is enough.
inline uint group_farthest(Candidate mine, threadgroup int* shared, uint step, uint lane, uint simd, uint simds) {
  const Candidate best = simd_farthest(mine);
  if (simds == 1) return best.index;
  threadgroup int* slots = shared + (step & 1) * 16;
  if (lane == 0) {
    slots[simd] = best.key;
    slots[8 + simd] = int(best.index);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint source = min(lane, simds - 1);
  return simd_farthest({slots[source], uint(slots[8 + source])}).index;
}

// Samples a whole 3-D cloud. Each thread keeps kPerThread points and their keys in registers.
template <uint kPerThread>
inline void sample_in_registers(device const float* all_points, Cloud cloud, device long* out, threadgroup int* shared,
                                uint lane, uint simd, uint simds) {
  device const float* points = all_points + cloud.first_point * 3;
  const uint id = simd * 32 + lane, threads = simds * 32;
  Point my_points[kPerThread];
  int keys[kPerThread];
#pragma unroll
  for (uint i = 0; i < kPerThread; ++i) {
    // A place beyond the cloud repeats its last point, and counts as taken.
    my_points[i] = load_point(points, min(id + i * threads, cloud.size - 1), 3);
    keys[i] = id + i * threads < cloud.size ? kInfinity : kTaken;
  }
  uint latest = cloud.start;
  for (uint step = 0; step < cloud.samples; ++step) {
    if (id == 0) out[cloud.first_sample + step] = long(cloud.first_point + latest);
    const Point sample = load_point(points, latest, 3);
    Candidate best = {kTaken, 0};
#pragma unroll
    for (uint i = 0; i < kPerThread; ++i) {
      const uint index = id + i * threads;
      keys[i] = index == latest ? kTaken : min(keys[i], distance_key(my_points[i], sample, 3));
      if (keys[i] > best.key) best = {keys[i], index};
    }
    latest = group_farthest(best, shared, step, lane, simd, simds);
  }
}

// Samples 3-D clouds of up to 1,024 points.
kernel void fps_small(device const float* points, device const int* table, device const float* random,
                      device long* out, uint group [[threadgroup_position_in_grid]],
                      uint lane [[thread_index_in_simdgroup]], uint simd [[simdgroup_index_in_threadgroup]],
                      uint simds [[simdgroups_per_threadgroup]]) {
  threadgroup int shared[32];
  sample_in_registers<4>(points, read_cloud(table, random, group), out, shared, lane, simd, simds);
}

// Samples 3-D clouds of up to 4,096 points.
kernel void fps_medium(device const float* points, device const int* table, device const float* random,
                       device long* out, uint group [[threadgroup_position_in_grid]],
                       uint lane [[thread_index_in_simdgroup]], uint simd [[simdgroup_index_in_threadgroup]],
                       uint simds [[simdgroups_per_threadgroup]]) {
  threadgroup int shared[32];
  sample_in_registers<16>(points, read_cloud(table, random, group), out, shared, lane, simd, simds);
}

// Writes a sort key for each point: its cloud in the high bits, and its Morton code in the low ones. That code
// interleaves the bits of a grid cell's first three coordinates, so points with near codes mostly lie together.
// `low` and `high` are the bounds of all points, of shape (dim).
kernel void fps_order(device const float* points, device const int* cloud_of_point, device const float* low,
                      device const float* high, device int* keys, constant long& count, constant long& dim,
                      constant long& bits_per_axis, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  uint key = uint(cloud_of_point[id]) << uint(3 * bits_per_axis);
  for (uint axis = 0; axis < min(num_axes(dim), 3u); ++axis) {
    const float fraction = (points[id * num_axes(dim) + axis] - low[axis]) / max(high[axis] - low[axis], 1e-30f);
    const uint cells = 1u << uint(bits_per_axis);
    const uint cell = min(uint(clamp(fraction, 0.0f, 1.0f) * float(cells)), cells - 1);
    for (uint bit = 0; bit < uint(bits_per_axis); ++bit) key |= (cell >> bit & 1) << (3 * bit + axis);
  }
  keys[id] = int(key);
}

// One step of fps_large, as one lane sees it. That kernel describes the buffers.
struct Step {
  device const float* sorted;
  device const long* order;
  device int* keys;
  device const float* boxes;
  device int* candidates;
  Point sample;
  uint latest;  // the sample's index
  uint dim, stride;
  uint my_first, last_point;  // this lane's first point, and the cloud's last
  uint first_slot, my_blocks;
  uint lane, simds;
};

inline Candidate read_candidate(Step step, uint slot) {
  return {step.candidates[slot], uint(step.candidates[step.stride + slot])};
}

inline void write_candidate(Step step, uint slot, Candidate candidate) {
  step.candidates[slot] = candidate.key;
  step.candidates[step.stride + slot] = int(candidate.index);
}

// Returns whether the sample can change a key in the box at `slot`, whose farthest point is `best`.
// A box that only ties is skipped, or each step among duplicates would visit them all.
inline bool may_change(Step step, uint slot, Candidate best) {
  const int key = box_key(step.sample, step.boxes + slot, step.stride, step.dim);
  return key < best.key || best.index == step.latest || best.key == kInfinity;
}

// Lowers the keys in one of the SIMD group's blocks, and gives every lane its farthest point.
inline Candidate update_block(Step step, uint block) {
  const uint my_first = step.my_first + block * step.simds * kBlock;
  // All loads come before the first store, so that they can overlap.
  Candidate updated[kBlock / 32];
#pragma unroll
  for (uint i = 0; i < kBlock / 32; ++i) {
    const uint place = min(my_first + i * 32, step.last_point), index = uint(step.order[place]);
    const int key = distance_key(load_point(step.sorted, place, step.dim), step.sample, step.dim);
    const bool is_taken = my_first + i * 32 > step.last_point || index == step.latest;
    updated[i] = {is_taken ? kTaken : min(step.keys[place], key), index};
  }
#pragma unroll
  for (uint i = 0; i < kBlock / 32; ++i) {
    if (my_first + i * 32 <= step.last_point) step.keys[my_first + i * 32] = updated[i].key;
    updated[0] = farther(updated[0], updated[i]);
  }
  return simd_farthest(updated[0]);
}

// Updates a region, and gives each lane the farthest point of its own block there.
inline Candidate update_region(Step step, uint region) {
  const uint slot = step.first_slot + region * 32 + step.lane;
  const bool has_block = region * 32 + step.lane < step.my_blocks;
  Candidate best = {kTaken, 0};
  if (has_block) best = read_candidate(step, slot);
  const bool changes = has_block && may_change(step, slot, best);
  // Each lane has tested one block, and all lanes together update each that may change.
  for (uint pending = votes(changes); pending; pending &= pending - 1) {
    const Candidate new_best = update_block(step, region * 32 + ctz(pending));
    if (step.lane == ctz(pending)) best = new_best;
  }
  if (changes) write_candidate(step, slot, best);
  return best;
}

// Updates the regions whose slots start at `first`, and gives each lane the farthest point of its own ones.
inline Candidate update_regions(Step step, uint first, uint regions) {
  Candidate best_of_all = {kTaken, 0};
  for (uint base = 0; base < regions; base += 32) {
    const uint slot = first + base + step.lane;
    const bool has_region = base + step.lane < regions;
    Candidate best = {kTaken, 0};
    if (has_region) best = read_candidate(step, slot);
    const bool changes = has_region && may_change(step, slot, best);
    for (uint pending = votes(changes); pending; pending &= pending - 1) {
      const Candidate new_best = simd_farthest(update_region(step, base + ctz(pending)));
      if (step.lane == ctz(pending)) best = new_best;
    }
    if (changes) write_candidate(step, slot, best);
    best_of_all = farther(best_of_all, best);
  }
  return best_of_all;
}

// Samples clouds of any size and dimension. One launch takes the steps from `begin` to `end`.
//
// The points are cut into blocks of kBlock that lie together. A step skips each block whose bounding box is so far
// from the latest sample that none of its keys can change. In the same way it skips whole regions, each of which is 32
// blocks of one SIMD group.
//
//   sorted      (count, dim)               the points in an order that keeps near ones together
//   order       (count)                    the index in `points` of each sorted point
//   keys        (count)                    the key of each sorted point
//   boxes       (2 * dim, 2 * all_blocks)  each block's bounding box, as box_key reads it, and then each region's
//   candidates  (2, 2 * all_blocks)        the key and the index of the farthest point of each, likewise
//
// The last three are set up when `begin` is 0, and carry the state to the next launch. A key is only ever touched by
// one thread, and so are a box and its candidate, so device memory needs no barrier.
kernel void fps_large(device const float* points, device const float* sorted, device const long* order,
                      device const int* table, device const float* random, device int* keys, device float* boxes,
                      device int* candidates, device long* out, constant long& dimensions, constant long& all_blocks,
                      constant long& begin, constant long& end, uint group [[threadgroup_position_in_grid]],
                      uint lane [[thread_index_in_simdgroup]], uint simd [[simdgroup_index_in_threadgroup]],
                      uint simds [[simdgroups_per_threadgroup]]) {
  threadgroup int shared[32];
  const Cloud cloud = read_cloud(table, random, group);
  if (uint(begin) >= cloud.samples) return;
  const uint dim = num_axes(dimensions), stride = 2 * uint(all_blocks);
  const uint last_point = cloud.first_point + cloud.size - 1;
  // Blocks are dealt to the SIMD groups in turn, so that the few near a sample are shared out evenly. A group's blocks
  // have consecutive slots in `boxes` and `candidates`, and lane i looks after its blocks i, i + 32 and so on.
  const uint blocks = (cloud.size + kBlock - 1) / kBlock;
  const uint my_blocks = (blocks + simds - 1 - simd) / simds;
  const uint first_slot = cloud.first_block + simd * ((blocks + simds - 1) / simds);
  // Regions are shared out among the lanes in the same way. A group with a single one never tests it.
  const uint my_regions = (my_blocks + 31) / 32, first_region = uint(all_blocks) + first_slot;

  // The first launch finds each block's box, and puts every point infinitely far away.
  for (uint block = 0; begin == 0 && block < my_blocks; ++block) {
    const uint my_first = cloud.first_point + (block * simds + simd) * kBlock + lane;
    const uint slot = first_slot + block;
    for (uint axis = 0; axis < dim; ++axis) {
      float low = FLT_MAX, high = -FLT_MAX;
      for (uint i = 0; i < kBlock; i += 32) {
        const float value = sorted[min(my_first + i, last_point) * dim + axis];
        low = min(low, value);
        high = max(high, value);
      }
      low = simd_min(low);
      high = simd_max(high);
      if (lane == block % 32) {
        boxes[2 * axis * stride + slot] = low;
        boxes[(2 * axis + 1) * stride + slot] = high;
        candidates[slot] = kInfinity;
        candidates[stride + slot] = 0;
      }
    }
    for (uint i = my_first; i <= min(my_first + kBlock - 32, last_point); i += 32) keys[i] = kInfinity;
  }
  for (uint region = 0; begin == 0 && region < my_regions; ++region) {
    const uint slot = first_slot + region * 32 + lane;
    const bool has_block = region * 32 + lane < my_blocks;
    for (uint axis = 0; axis < dim; ++axis) {
      const float low = simd_min(has_block ? boxes[2 * axis * stride + slot] : FLT_MAX);
      const float high = simd_max(has_block ? boxes[(2 * axis + 1) * stride + slot] : -FLT_MAX);
      if (lane == region % 32) {
        boxes[2 * axis * stride + first_region + region] = low;
        boxes[(2 * axis + 1) * stride + first_region + region] = high;
        candidates[first_region + region] = kInfinity;
        candidates[stride + first_region + region] = 0;
      }
    }
  }

  uint latest = begin == 0 ? cloud.first_point + cloud.start : uint(out[cloud.first_sample + uint(begin) - 1]);
  if (begin == 0 && simd == 0 && lane == 0) out[cloud.first_sample] = long(latest);
  for (uint step = max(uint(begin), 1u); step < min(uint(end), cloud.samples); ++step) {
    const Step state = {sorted, order, keys, boxes, candidates, load_point(points, latest, dim), latest, dim, stride,
                        cloud.first_point + simd * kBlock + lane, last_point, first_slot, my_blocks, lane, simds};
    const Candidate best = my_regions > 1 ? update_regions(state, first_region, my_regions) : update_region(state, 0);
    latest = group_farthest(best, shared, step, lane, simd, simds);
    if (simd == 0 && lane == 0) out[cloud.first_sample + step] = long(latest);
  }
}
