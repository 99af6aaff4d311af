// Builds a k-d tree over a batch of clouds. It follows clouds.metal, and tree.py describes the tree.

// The points from which a cell's widest axis is judged. Any axis gives a valid tree, so a sample is enough.
constant constexpr uint kSamples = 32;

// Returns the first index in `range` whose cloud is not below `cloud`, or the end of the range.
inline uint first_not_below(device const long* batch, Range range, long cloud) {
  while (range.first < range.stop) {
    const uint middle = (range.first + range.stop) / 2;
    if (batch[middle] < cloud) range.first = middle + 1;
    else range.stop = middle;
  }
  return range.first;
}

// Returns the cell of a place: the part of its run of `run` places that is in the same cloud.
// The runs start at place 0 or, with `by_cloud`, at the cloud's first place.
inline Range cell_of(uint place, uint run, device const long* batch, uint count, long has_batch, long by_cloud) {
  const uint origin = has_batch && by_cloud ? first_not_below(batch, {0, place}, batch[place]) : 0;
  const uint first = place - ((place - origin) & (run - 1));
  Range cell = {first, min(first + run, count)};
  if (!has_batch) return cell;
  if (batch[cell.first] != batch[place]) cell.first = first_not_below(batch, {cell.first, place}, batch[place]);
  if (batch[cell.stop - 1] != batch[place]) cell.stop = first_not_below(batch, {place, cell.stop}, batch[place] + 1);
  return cell;
}

// Writes one point's key in each thread. Sorting by the keys sorts each cell along its widest axis.
// A cell has 2^`spare_bits` keys for each of its places, so no point leaves its cell, however the floats round.
kernel void split_keys(device const float* sorted, device const long* batch, device int* keys, constant long& count,
                       constant long& dimensions, constant long& has_batch, constant long& by_cloud,
                       constant long& run, constant long& spare_bits, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint dim = num_axes(dimensions);
  const Range cell = cell_of(id, uint(run), batch, uint(count), has_batch, by_cloud);
  const uint size = cell.stop - cell.first;

  float widest = -1.0f, offset = 0.0f;
  for (uint axis = 0; axis < dim; ++axis) {
    float low = FLT_MAX, high = -FLT_MAX;
#pragma unroll
    for (uint sample = 0; sample < kSamples; ++sample) {
      // Steps of the golden ratio spread the samples evenly, and never fall in with the rows of a grid.
      const float fraction = float(sample * 40503u & 0xffffu) * (1.0f / 65536.0f);
      const float value = sorted[(cell.first + uint(fraction * float(size))) * dim + axis];
      low = min(low, value);
      high = max(high, value);
    }
    // The coordinates are scaled down, so that no sum or difference overflows.
    const float width = 0.125f * high - 0.125f * low;
    if (width > widest) {
      widest = width;
      offset = 0.125f * sorted[id * dim + axis] - (0.0625f * low + 0.0625f * high);
    }
  }
  // This squeezes the whole axis into (0, 1), so points beyond the samples keep their order too.
  const float fraction = clamp(0.5f + 0.5f * offset / (abs(offset) + widest + 1e-30f), 0.0f, 1.0f);
  const uint cell_keys = size << uint(spare_bits);
  keys[id] = int((cell.first << uint(spare_bits)) + min(uint(fraction * float(cell_keys)), cell_keys - 1));
}

// Moves one point and its index in each thread, from the place that `sources` names.
kernel void move_points(device const long* sources, device const float* sorted, device const int* order,
                        device float* new_sorted, device int* new_order, constant long& count,
                        constant long& dimensions, uint id [[thread_position_in_grid]]) {
  if (id >= uint(count)) return;
  const uint dim = num_axes(dimensions), source = uint(sources[id]);
  for (uint axis = 0; axis < dim; ++axis) new_sorted[id * dim + axis] = sorted[source * dim + axis];
  new_order[id] = order[source];
}

// Writes one node's box and lowest index in each SIMD group, from those of its children: one for each lane.
// The level's nodes start at `first_node`, and its `children` end there. If that is 0, the children are the points.
kernel void bound_nodes(device const float* sorted, device const int* order, device float* boxes, device int* lowest,
                        constant long& dimensions, constant long& nodes, constant long& first_node,
                        constant long& children, uint position [[thread_position_in_grid]],
                        uint lane [[thread_index_in_simdgroup]]) {
  if (position / 32 * 32 >= uint(children)) return;
  const uint dim = num_axes(dimensions), stride = uint(nodes), node = uint(first_node) + position / 32;
  const uint child = min(position, uint(children) - 1) + (first_node ? uint(first_node - children) : 0);
  for (uint axis = 0; axis < dim; ++axis) {
    const float low = simd_min(first_node ? boxes[2 * axis * stride + child] : sorted[child * dim + axis]);
    const float high = simd_max(first_node ? boxes[(2 * axis + 1) * stride + child] : sorted[child * dim + axis]);
    if (lane == 0) {
      boxes[2 * axis * stride + node] = low;
      boxes[(2 * axis + 1) * stride + node] = high;
    }
  }
  const int index = simd_min(first_node ? lowest[child] : order[child]);
  if (lane == 0) lowest[node] = index;
}
