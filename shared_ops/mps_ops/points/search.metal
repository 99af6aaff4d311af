// What the scan in scan_search.metal and the walk in tree_search.metal share. It follows clouds.metal.
// In both, one SIMD group of 32 lanes serves each query, and all its lanes call these functions together.

// Returns the first index whose cloud is not below `cloud`. Each lane tests one place, so each round makes the range
// 32 times narrower.
inline uint lower_bound(device const long* batch, uint count, long cloud, uint lane) {
  uint low = 0, high = count;
  while (low < high) {
    const uint step = (high - low + 31) / 32, place = low + lane * step;
    const uint lanes_below = popcount(votes(place < high && batch[place] < cloud));
    high = min(high, low + lanes_below * step);
    low = lanes_below ? low + (lanes_below - 1) * step + 1 : low;
  }
  return high;
}

// Returns the range of the points that are in the cloud of query `id`.
inline Range cloud_of_query(device const long* batch, device const long* query_batch, long count, long has_batch,
                            uint id, uint lane) {
  if (!has_batch) return {0, uint(count)};
  const uint first = lower_bound(batch, uint(count), query_batch[id], lane);
  // The max keeps the range valid for an unsorted batch, which the host refuses only after the first run.
  return {first, max(first, lower_bound(batch, uint(count), query_batch[id] + 1, lane))};
}

// These return where in the edges, of shape (2, edges), the row of queries and the row of points start.
inline uint query_row(long flip, long edges) { return flip ? uint(edges) : 0; }
inline uint point_row(long flip, long edges) { return flip ? 0 : uint(edges); }

struct Neighbor { int key; uint index; };

// Neighbours are ordered by distance, and then by index.
inline bool before(Neighbor a, Neighbor b) { return a.key < b.key || (a.key == b.key && a.index < b.index); }

inline Neighbor from_lane(Neighbor neighbor, uint lane) {
  return {simd_shuffle(neighbor.key, ushort(lane)), simd_shuffle(neighbor.index, ushort(lane))};
}

// A sorted list of the nearest points so far, spread over the SIMD group: lane i holds place i.
struct Ranking {
  Neighbor mine;
  Neighbor worst;       // the entry at `last_place`, which a point must beat to enter the list
  Neighbor last_known;  // the last neighbour that is written already; only points after it may enter
  uint last_place;
};

// Returns an empty list for the next `wanted` neighbours, or for 32 of them. `wanted` is not 0.
inline Ranking empty_ranking(uint wanted) { return {{INT_MAX, 0}, {INT_MAX, 0}, {-1, 0}, min(wanted, 32u) - 1}; }

// Inserts into the list, one at a time, each lane's candidate that belongs there.
inline void rank_candidates(Neighbor candidate, uint lane, thread Ranking& ranking) {
  uint pending = votes(before(candidate, ranking.worst) && before(ranking.last_known, candidate));
  while (pending) {
    const Neighbor entering = from_lane(candidate, ctz(pending));
    // Each entry that comes after the new one moves to the next lane, and the new one fills the gap.
    const Neighbor previous = {simd_shuffle_up(ranking.mine.key, 1), simd_shuffle_up(ranking.mine.index, 1)};
    if (before(entering, ranking.mine)) ranking.mine = lane && before(entering, previous) ? previous : entering;
    ranking.worst = from_lane(ranking.mine, ranking.last_place);
    pending &= (pending - 1) & votes(before(candidate, ranking.worst));
  }
}

// Writes the list as the edges of query `id`, from `first_edge` on.
inline void write_ranking(Ranking ranking, uint id, uint lane, device long* out, uint first_edge, long flip,
                          long edges) {
  if (lane > ranking.last_place) return;
  out[query_row(flip, edges) + first_edge + lane] = long(id);
  out[point_row(flip, edges) + first_edge + lane] = long(ranking.mine.index);
}
