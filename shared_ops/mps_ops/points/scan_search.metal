// Neighbour search by a scan of the cloud, with one SIMD group of 32 lanes for each query. It follows search.metal.
//
// The group visits points in blocks of 32 consecutive ones, one for each lane. In a large input each block has a
// bounding box, and a block that is too far away is skipped. That pays whenever points that are stored together lie
// together, as in a scan.
//
// Points with other than three coordinates, such as a layer's features, are first rearranged by interleave_blocks.
//
// The host runs each search twice: with `edges` 0 to count each query's neighbours, and then to write the edges.
// Both search kernels take these arguments:
//
//   points, batch         (count, dim), (count)  the points, and their clouds if `has_batch`
//   boxes                 (2 * dim, blocks)      from block_boxes; `blocks` is 0 if there are none
//   queries, query_batch  (m, dim), (m)          the queries, of which a launch serves those from `begin` to `end`
//   counts                (m + 1)                written by the first run; it starts as zeros
//   ends                  (m)                    the cumulative sum of the counts, read by the second run
//   out                   (2, edges)             a row of queries and a row of points, or the reverse with `flip`
//   skip_self                                    1 if the queries are the points, and none may find itself
//   reach                                        the most points that a query may scan. If one needs more, the first
//                                                run sets the last of `counts`, at `m`, and the host builds a tree

// One query, as one lane sees it.
struct Search {
  device const float* points;
  device const float* boxes;
  Point query;
  uint dim;
  uint first, stop;  // the range of points in the query's cloud
  uint blocks, lane;
  uint skipped;  // the point that must not be found, or UINT_MAX
};

inline Search begin_search(device const float* points, device const long* batch, device const float* boxes,
                           device const float* queries, device const long* query_batch, long count, long dim,
                           long has_batch, long blocks, long skip_self, uint id, uint lane) {
  const Range cloud = cloud_of_query(batch, query_batch, count, has_batch, id, lane);
  return {points, boxes, load_point(queries, id, num_axes(dim)), num_axes(dim), cloud.first, cloud.stop, uint(blocks),
          lane, skip_self ? id : UINT_MAX};
}

// Returns the key of the distance from a point to the query.
inline int point_key(Search search, uint index) {
#ifdef THREE_D
  return distance_key(load_point(search.points, index, 3), search.query, 3);
#else
  const Point point = {search.points + index / 32 * 32 * search.dim + index % 32};
  return distance_key(point, search.query, search.dim, 32);
#endif
}

// Returns the distance key of this lane's point in `block`, or INT_MAX if that point cannot be a neighbour.
inline int candidate_key(Search search, uint block) {
  const uint index = block * 32 + search.lane;
  if (index < search.first || index >= search.stop || index == search.skipped) return INT_MAX;
  return point_key(search, index);
}

// Returns a lower bound on the keys in block `base + lane`, or INT_MAX if that block is beyond the cloud.
inline int block_key(Search search, uint base) {
  const uint block = base + search.lane;
  if (block * 32 >= search.stop) return INT_MAX;
  return search.blocks ? box_key(search.query, search.boxes + block, search.blocks, search.dim) : 0;
}

// Copies one coordinate in each thread into `out`, of shape (blocks, dim, 32). There the lanes of a search read 32
// consecutive floats for each axis, where in `points` each lane would read a cache line of its own.
kernel void interleave_blocks(device const float* points, device float* out, constant long& count, constant long& dim,
                              uint id [[thread_position_in_grid]]) {
  const uint axis = id / 32 % uint(dim), index = id / 32 / uint(dim) * 32 + id % 32;
  if (index < uint(count)) out[id] = points[index * uint(dim) + axis];
}

// Writes the bounding box of one block in each thread, as box_key reads it.
kernel void block_boxes(device const float* points, device float* boxes, constant long& count, constant long& dim,
                        constant long& blocks, uint id [[thread_position_in_grid]]) {
  if (id >= uint(blocks)) return;
  for (uint axis = 0; axis < num_axes(dim); ++axis) {
    float low = FLT_MAX, high = -FLT_MAX;
    for (uint index = id * 32; index < min(id * 32 + 32, uint(count)); ++index) {
      low = min(low, points[index * num_axes(dim) + axis]);
      high = max(high, points[index * num_axes(dim) + axis]);
    }
    boxes[2 * axis * uint(blocks) + id] = low;
    boxes[(2 * axis + 1) * uint(blocks) + id] = high;
  }
}

// Finds each query's first `max_neighbors` points that are strictly nearer than the radius.
kernel void radius_search(
    device const float* points, device const long* batch, device const float* boxes, device const float* queries,
    device const long* query_batch, device atomic_int* counts, device const long* ends, device long* out,
    constant long& count, constant long& dim, constant long& has_batch, constant long& blocks,
    constant long& skip_self, constant long& max_neighbors, constant long& flip, constant long& edges,
    constant long& m, constant long& reach, constant long& begin, constant long& end, constant float& squared_radius,
    uint position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const uint id = uint(begin) + position / 32;
  if (id >= uint(end)) return;
  Search search =
      begin_search(points, batch, boxes, queries, query_batch, count, dim, has_batch, blocks, skip_self, id, lane);
  // Even in a large cloud, a crowded radius may fill its cap within reach. Once one query has not, the others give up.
  const bool is_cut = search.stop - search.first > uint(reach);
  if (is_cut && !edges && votes(atomic_load_explicit(counts + m, memory_order_relaxed) != 0)) return;
  if (is_cut) search.stop = search.first + uint(reach);
  const uint first_edge = edges && id ? uint(ends[id - 1]) : 0;
  const uint wanted = edges ? uint(ends[id]) - first_edge : uint(max_neighbors);
  const int limit = as_type<int>(squared_radius);

  uint found = 0;
  for (uint base = search.first / 32; base * 32 < search.stop && found < wanted; base += 32) {
    // `pending` has a bit for each of the next 32 blocks that may reach into the radius.
    for (uint pending = votes(block_key(search, base) < limit); pending && found < wanted; pending &= pending - 1) {
      const uint block = base + ctz(pending);
      const bool inside = candidate_key(search, block) < limit;
      const uint hits = votes(inside);
      // This lane's edge comes after those of the lanes below it.
      const uint slot = found + popcount(hits & ((1u << lane) - 1));
      if (edges && inside && slot < wanted) {
        out[query_row(flip, edges) + first_edge + slot] = long(id);
        out[point_row(flip, edges) + first_edge + slot] = long(block * 32 + lane);
      }
      found += popcount(hits);
    }
  }
  if (edges || lane != 0) return;
  atomic_store_explicit(counts + id, int(min(found, wanted)), memory_order_relaxed);
  if (is_cut && found < wanted) atomic_store_explicit(counts + m, 1, memory_order_relaxed);
}

// Inserts into the list each point of `block` that belongs there.
inline void rank_block(Search search, uint block, thread Ranking& ranking) {
  rank_candidates({candidate_key(search, block), block * 32 + search.lane}, search.lane, ranking);
}

// Finds up to 32 more of each query's nearest points, after the `known` that earlier launches wrote.
kernel void knn_search(
    device const float* points, device const long* batch, device const float* boxes, device const float* queries,
    device const long* query_batch, device atomic_int* counts, device const long* ends, device long* out,
    constant long& count, constant long& dim, constant long& has_batch, constant long& blocks,
    constant long& skip_self, constant long& max_neighbors, constant long& flip, constant long& edges,
    constant long& m, constant long& reach, constant long& begin, constant long& end, constant long& known,
    uint position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const uint id = uint(begin) + position / 32;
  if (id >= uint(end)) return;
  const Search search =
      begin_search(points, batch, boxes, queries, query_batch, count, dim, has_batch, blocks, skip_self, id, lane);
  if (!edges) {
    if (lane != 0) return;
    const long size = long(search.stop - search.first);
    atomic_store_explicit(counts + id, int(min(size - skip_self, long(max_neighbors))), memory_order_relaxed);
    if (size > reach) atomic_store_explicit(counts + m, 1, memory_order_relaxed);
    return;
  }
  const uint first_edge = (id ? uint(ends[id - 1]) : 0) + uint(known);
  if (first_edge >= uint(ends[id])) return;

  Ranking ranking = empty_ranking(uint(ends[id]) - first_edge);
  if (known) {
    const uint index = uint(out[point_row(flip, edges) + first_edge - 1]);
    ranking.last_known = {point_key(search, index), index};
  }
  // The nearest block goes first. It fills the list with near points, so that most other blocks can be skipped.
  Neighbor my_nearest = {INT_MAX, search.first / 32};
  for (uint base = search.first / 32; blocks && base * 32 < search.stop; base += 32) {
    const int key = block_key(search, base);
    if (key < my_nearest.key) my_nearest = {key, base + lane};
  }
  const uint nearest_block = simd_min(simd_min(my_nearest.key) == my_nearest.key ? my_nearest.index : UINT_MAX);
  rank_block(search, nearest_block, ranking);
  for (uint base = search.first / 32; base * 32 < search.stop; base += 32) {
    const int key = block_key(search, base);
    for (uint pending = votes(key < INT_MAX && key <= ranking.worst.key); pending; pending &= pending - 1) {
      if (base + ctz(pending) != nearest_block) rank_block(search, base + ctz(pending), ranking);
    }
  }
  write_ranking(ranking, id, lane, out, first_edge, flip, edges);
}
