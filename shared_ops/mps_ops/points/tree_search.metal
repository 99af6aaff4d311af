// Neighbour search in the k-d tree of tree.py, with one SIMD group for each query. It follows search.metal.
//
// Both searches rank the points by a key and then by index. For the nearest points, the key is the distance's. For a
// radius, it is 0 for every point inside, which leaves the lowest indices first. No point of a node comes before the
// pair of its box's key and its lowest index. So the walk takes a node's children in the order of those pairs, and
// leaves out the ones that cannot enter the ranking. That also ends it early among duplicates and in a crowded radius.

// What stays the same during one query's walk.
struct Walk {
  device const float* sorted;
  device const int* order;
  device const float* boxes;
  device const int* lowest;
  uint count, nodes, dim;
  Point query;
  Range cloud;
  uint skipped;  // the point that must not be found, or UINT_MAX
  int limit;     // the key of the radius, or -1 for the nearest points
  uint lane;
  bool only_counts;
};

struct Progress {
  Ranking ranking;
  int missing;      // when counting: the neighbours that would fill the cap
  int visits_left;  // below 0 if the walk was cut short
};

inline Walk begin_walk(device const float* sorted, device const int* order, device const float* boxes,
                       device const int* lowest, long count, long nodes, uint dim, Point query, Range cloud,
                       uint skipped, float squared_radius, uint lane, bool only_counts) {
  const int limit = squared_radius < 0.0f ? -1 : as_type<int>(squared_radius);
  return {sorted, order, boxes, lowest, uint(count), uint(nodes), dim, query, cloud, skipped, limit, lane, only_counts};
}

// Turns the key of a distance into the key by which this search ranks. INT_MAX is for what lies outside the radius.
inline int ranking_key(Walk walk, int key) { return walk.limit < 0 ? key : key < walk.limit ? 0 : INT_MAX; }

// Ends the walk, since nothing comes before this entry.
inline void stop_walk(thread Progress& progress) { progress.ranking.worst = {-1, 0}; }

// The children of a node, one for each lane.
struct Children {
  uint first;      // the first one's number in its level
  Neighbor bound;  // no point of this lane's child comes before it; the key is INT_MAX once the child is taken
  bool is_shared;  // whether this lane's child holds points of other clouds too
  uint taken;      // the number of the child that take_next chose last
};

// Returns the children of `parent`. They are nodes of `height`, which hold 32^height points each.
inline Children children_of(Walk walk, uint parent, uint height) {
  const uint child = parent * 32 + walk.lane;
  Children children = {parent * 32, {INT_MAX, 0}, false, 0};
  if (child < walk.cloud.first >> (5 * height) || child > (walk.cloud.stop - 1) >> (5 * height)) return children;
  uint node = child;
  for (uint lower = 1; lower < height; ++lower) node += ((walk.count - 1) >> (5 * lower)) + 1;
  const int key = box_key(walk.query, walk.boxes + node, walk.nodes, walk.dim);
  children.bound = {ranking_key(walk, key), uint(walk.lowest[node])};
  children.is_shared =
      child << (5 * height) < walk.cloud.first || min((child + 1) << (5 * height), walk.count) > walk.cloud.stop;
  return children;
}

// Takes the most promising child that is left. Returns false if none can improve the ranking, or no visit is left.
inline bool take_next(thread Children& children, uint lane, thread Progress& progress) {
  const bool may_improve = before(children.bound, progress.ranking.worst);
  if (!votes(may_improve)) return false;
  if (--progress.visits_left < 0) {
    stop_walk(progress);
    return false;
  }
  // Another cloud's points widen a box, so that it may hold the query though no near point. Such a child loses ties.
  const Neighbor bound = {may_improve ? children.bound.key + int(children.is_shared) : INT_MAX, children.bound.index};
  const int key = simd_min(bound.key);
  const uint index = simd_min(bound.key == key ? bound.index : UINT_MAX);
  const uint owner = ctz(votes(bound.key == key && bound.index == index));
  if (lane == owner) children.bound.key = INT_MAX;
  children.taken = children.first + owner;
  return true;
}

// Ranks or counts the points of a leaf.
inline void visit_leaf(Walk walk, uint leaf, thread Progress& progress) {
  const uint place = leaf * 32 + walk.lane;
  Neighbor candidate = {INT_MAX, 0};
  if (place >= walk.cloud.first && place < walk.cloud.stop) {
    const int key = distance_key(load_point(walk.sorted, place, walk.dim), walk.query, walk.dim);
    const uint index = uint(walk.order[place]);
    candidate = {index == walk.skipped ? INT_MAX : ranking_key(walk, key), index};
  }
  if (walk.only_counts) {
    progress.missing -= int(popcount(votes(candidate.key == 0)));
    if (progress.missing <= 0) stop_walk(progress);
  } else {
    rank_candidates(candidate, walk.lane, progress.ranking);
  }
}

// Walks the whole tree, depth first. Metal has no recursion, so each level has a loop.
inline void walk_tree(Walk walk, thread Progress& progress) {
  for (Children fifth = children_of(walk, 0, 5); take_next(fifth, walk.lane, progress);)
    for (Children fourth = children_of(walk, fifth.taken, 4); take_next(fourth, walk.lane, progress);)
      for (Children third = children_of(walk, fourth.taken, 3); take_next(third, walk.lane, progress);)
        for (Children second = children_of(walk, third.taken, 2); take_next(second, walk.lane, progress);)
          for (Children leaves = children_of(walk, second.taken, 1); take_next(leaves, walk.lane, progress);)
            visit_leaf(walk, leaves.taken, progress);
}

// Adds a query to `unfinished`, which holds the number of its entries and then the entries.
inline void leave_unfinished(device atomic_int* unfinished, uint id) {
  const int slot = atomic_fetch_add_explicit(unfinished, 1, memory_order_relaxed);
  atomic_store_explicit(unfinished + 1 + slot, int(id), memory_order_relaxed);
}

// Both kernels serve the queries whose indices are in `todo`, from `begin` to `end`. A query may visit `visits` nodes,
// which bounds the launch's time. If that is not enough, it is added to `unfinished` for a later launch.
// `squared_radius` is negative for the nearest points. For the other arguments, see tree.py and scan_search.metal.

// Counts each query's points within the radius, up to `max_neighbors`. An unfinished count is a lower bound.
kernel void tree_count(
    device const float* sorted, device const int* order, device const float* boxes, device const int* lowest,
    device const long* batch, device const float* queries, device const long* query_batch, constant long& count,
    constant long& nodes, constant long& dimensions, constant long& has_batch, constant long& skip_self,
    constant float& squared_radius, device const int* todo, device atomic_int* unfinished, constant long& begin,
    constant long& end, constant long& visits, device int* counts, constant long& max_neighbors,
    uint position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  if (uint(begin) + position / 32 >= uint(end)) return;
  const uint id = uint(todo[uint(begin) + position / 32]), dim = num_axes(dimensions);
  const Range cloud = cloud_of_query(batch, query_batch, count, has_batch, id, lane);
  const Walk walk = begin_walk(sorted, order, boxes, lowest, count, nodes, dim, load_point(queries, id, dim), cloud,
                               skip_self ? id : UINT_MAX, squared_radius, lane, true);
  Progress progress = {empty_ranking(1), int(max_neighbors), int(visits)};
  if (cloud.first < cloud.stop) walk_tree(walk, progress);
  if (lane != 0) return;
  if (progress.visits_left < 0) leave_unfinished(unfinished, id);
  counts[id] = int(max_neighbors) - max(progress.missing, 0);
}

// Writes each query's edges, 32 with each walk. `written` counts them for a later launch, and starts as zeros.
kernel void tree_edges(
    device const float* sorted, device const int* order, device const float* boxes, device const int* lowest,
    device const long* batch, device const float* queries, device const long* query_batch, constant long& count,
    constant long& nodes, constant long& dimensions, constant long& has_batch, constant long& skip_self,
    constant float& squared_radius, device const int* todo, device atomic_int* unfinished, constant long& begin,
    constant long& end, constant long& visits, device const float* points, device const long* ends,
    device int* written, device long* out, constant long& flip, constant long& edges,
    uint position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  if (uint(begin) + position / 32 >= uint(end)) return;
  const uint id = uint(todo[uint(begin) + position / 32]), dim = num_axes(dimensions);
  const Range cloud = cloud_of_query(batch, query_batch, count, has_batch, id, lane);
  const Walk walk = begin_walk(sorted, order, boxes, lowest, count, nodes, dim, load_point(queries, id, dim), cloud,
                               skip_self ? id : UINT_MAX, squared_radius, lane, false);
  const uint first_edge = id ? uint(ends[id - 1]) : 0, stop_edge = uint(ends[id]);
  uint next_edge = first_edge + uint(simd_shuffle(lane == 0 ? written[id] : 0, ushort(0)));
  Neighbor last_known = {-1, 0};
  if (next_edge > first_edge) {
    const uint index = uint(out[point_row(flip, edges) + next_edge - 1]);
    last_known = {ranking_key(walk, distance_key(load_point(points, index, dim), walk.query, dim)), index};
  }
  Progress progress = {empty_ranking(1), 0, int(visits)};
  for (; next_edge < stop_edge; next_edge += 32) {
    progress.ranking = empty_ranking(stop_edge - next_edge);
    progress.ranking.last_known = last_known;
    walk_tree(walk, progress);
    if (progress.visits_left < 0) break;
    write_ranking(progress.ranking, id, lane, out, next_edge, flip, edges);
    last_known = progress.ranking.worst;
  }
  if (lane == 0 && next_edge < stop_edge) {
    written[id] = int(next_edge - first_edge);
    leave_unfinished(unfinished, id);
  }
}
