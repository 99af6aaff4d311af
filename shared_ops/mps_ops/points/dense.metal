// Turns the edges of a neighbour search into a table with a row for each query.
#include <metal_stdlib>
using namespace metal;

// `edges`, of shape (2, count), has a sorted row of queries and a row of points. A thread writes one place of `table`,
// of shape (queries, width): a point's index within its cloud, or -1 if the query has no more neighbours.
kernel void neighbor_table(device const long* edges, device long* table, constant long& count, constant long& queries,
                           constant long& width, constant long& cloud_size, uint id [[thread_position_in_grid]]) {
  const uint query = id / uint(width), total = uint(count);
  if (query >= uint(queries)) return;
  // This finds the query's first edge. No query has more than `width`, which bounds it from above.
  uint low = 0, high = min(total, query * uint(width));
  while (low < high) {
    const uint middle = low + (high - low) / 2;
    if (uint(edges[middle]) < query) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const uint edge = low + id % uint(width);
  const bool is_found = edge < total && uint(edges[edge]) == query;
  table[id] = is_found ? long(uint(edges[total + edge]) % uint(cloud_size)) : long(-1);
}
