// The transforms of Winograd's F(4, 3) convolution along one axis, at the points 0, ±kA, ±kB and infinity.

// These must match winograd.py.
constant constexpr float kA = 0.75f, kB = 1.5f;

struct Line { float at[6]; };

// Takes six inputs to the six points.
inline Line from_inputs(Line d) {
  const float a2 = kA * kA, b2 = kB * kB;
  const float even_a = d.at[4] - b2 * d.at[2], odd_a = kA * (d.at[3] - b2 * d.at[1]);
  const float even_b = d.at[4] - a2 * d.at[2], odd_b = kB * (d.at[3] - a2 * d.at[1]);
  return {{a2 * b2 * d.at[0] - (a2 + b2) * d.at[2] + d.at[4], even_a + odd_a, even_a - odd_a, even_b + odd_b,
           even_b - odd_b, a2 * b2 * d.at[1] - (a2 + b2) * d.at[3] + d.at[5]}};
}

// Takes the six points to four outputs. Output i is the sum of each point's value times its i-th power.
inline Line to_outputs(Line m) {
  const float sum_a = m.at[1] + m.at[2], odd_a = kA * (m.at[1] - m.at[2]);
  const float sum_b = m.at[3] + m.at[4], odd_b = kB * (m.at[3] - m.at[4]);
  return {{m.at[0] + sum_a + sum_b, odd_a + odd_b, kA * kA * sum_a + kB * kB * sum_b,
           kA * kA * odd_a + kB * kB * odd_b + m.at[5], 0.0f, 0.0f}};
}

// The transpose of to_outputs, which takes the gradients of four outputs to the six points.
inline Line from_outputs(Line g) {
  const float even_a = g.at[0] + kA * kA * g.at[2], odd_a = kA * (g.at[1] + kA * kA * g.at[3]);
  const float even_b = g.at[0] + kB * kB * g.at[2], odd_b = kB * (g.at[1] + kB * kB * g.at[3]);
  return {{g.at[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g.at[3]}};
}

inline Line to_points(Line line, bool is_output) {
  if (is_output) return from_outputs(line);
  return from_inputs(line);
}
