// Helpers for kernels over a row-major matrix of shape (rows, columns), such as one with a row for each edge.
// The host joins this file and the op's own file, in that order.
//
// A thread takes one column of a strip of `strip_rows` consecutive rows. Neighbouring threads take neighbouring
// columns, so together they read consecutive memory. A kernel whose threads take four columns counts them as one.
#include <metal_stdlib>
using namespace metal;

// One thread's share: `column`, from row `first` up to row `stop`, in a matrix of `width` columns.
struct Strip { uint column, first, stop, width; };

// A thread beyond the matrix gets a strip with no rows.
inline Strip strip_of_thread(uint id, long rows, long columns, long strip_rows) {
  const uint width = uint(columns);
  const uint first = min(id / width * uint(strip_rows), uint(rows));
  return {id % width, first, min(first + uint(strip_rows), uint(rows)), width};
}

// A thread loads a chunk of this many rows before it uses any, so that the loads can overlap.
constant constexpr uint kChunk = 4;

template <class T> struct Chunk { T at[kChunk]; };

// Loads the strip's column from `row` on. Past the strip's end, its last row repeats.
template <class T> inline Chunk<T> load_chunk(device const T* matrix, Strip strip, uint row) {
  Chunk<T> values;
  for (uint i = 0; i < kChunk; ++i) values.at[i] = matrix[min(row + i, strip.stop - 1) * strip.width + strip.column];
  return values;
}

// Loads the segments of the same rows from `segments`, of shape (rows). A padding row's is negative.
inline Chunk<int> load_segments(device const int* segments, Strip strip, uint row) {
  return load_chunk(segments, {0, strip.first, strip.stop, 1}, row);
}

// The same chunk of a matrix whose columns are taken four at a time.
struct Vectors { float4 at[kChunk]; };

inline Vectors load_vectors(device const float4* matrix, Strip strip, uint row) {
  Vectors values;
  for (uint i = 0; i < kChunk; ++i) values.at[i] = matrix[min(row + i, strip.stop - 1) * strip.width + strip.column];
  return values;
}
