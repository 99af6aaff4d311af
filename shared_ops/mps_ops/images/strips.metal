// How the kernels for training divide a batch of shape (samples, channels, area).
//
// A plane is one channel of one sample. It is cut into strips of consecutive pixels, and a SIMD group takes one strip
// at a time. Its lanes take neighbouring pixels, and sum among themselves with no barrier.

constant constexpr uint kLanes = 32;

// The sizes of a batch, and of its strips.
struct Strips { uint samples, channels, area, length, in_plane, in_channel; };

inline Strips strips_of(long samples, long channels, uint area, long strip_pixels) {
  const uint length = uint(strip_pixels), in_plane = (area + length - 1) / length;
  return {uint(samples), uint(channels), area, length, in_plane, uint(samples) * in_plane};
}

struct Strip {
  uint sample, channel;
  uint first, stop;  // Its pixels in the plane.
  uint lane;
};

// Returns one of a channel's strips, which are numbered through all samples.
inline Strip strip_of(Strips strips, uint channel, uint number, uint lane) {
  const uint first = number % strips.in_plane * strips.length;
  return {number / strips.in_plane, channel, first, min(first + strips.length, strips.area), lane};
}

// Returns where a strip's plane starts in a contiguous batch whose planes have this area.
inline uint plane_start(Strips strips, Strip strip, uint area) {
  return (strip.sample * strips.channels + strip.channel) * area;
}

// A lane loads a chunk of four pixels before it uses any, so that the loads can overlap.
constant constexpr uint kBurst = 4 * kLanes;

// Loads a lane's pixels from `pixel` on, with `filler` past the strip's end.
inline float4 load_chunk(device const float* plane, Strip strip, uint pixel, float filler = 0.0f) {
  device const float* first = plane + pixel;
  float4 values;
  for (uint i = 0; i < 4; ++i) values[i] = pixel + i * kLanes < strip.stop ? first[i * kLanes] : filler;
  return values;
}

inline void store_chunk(float4 values, device float* plane, Strip strip, uint pixel) {
  device float* first = plane + pixel;
  for (uint i = 0; i < 4; ++i) {
    if (pixel + i * kLanes < strip.stop) first[i * kLanes] = values[i];
  }
}

// Returns the sum of all lanes' chunks.
inline float total(float4 sums) { return simd_sum((sums.x + sums.y) + (sums.z + sums.w)); }
