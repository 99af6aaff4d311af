// A BatchNorm and a ReLU on four neighbouring columns of a matrix that has a row for each edge.

// The columns' coefficients. A normalised value is (x - mean) × scale + shift.
struct Norms {
  float4 mean, scale, shift, inverse_std;
  float cutoff;  // A normalised value that is at most this becomes 0. Without a ReLU it is NaN, which stops nothing.
};

// `coefficients` has those four rows, each of `fours` vectors.
inline Norms read_norms(device const float4* coefficients, uint four, uint fours, bool relu) {
  device const float4* own = coefficients + four;
  return {own[0], own[fours], own[2 * fours], own[3 * fours], relu ? 0.0f : NAN};
}

inline float normalise(Norms norms, float4 centred, uint j) { return fma(centred[j], norms.scale[j], norms.shift[j]); }

// Returns whether the ReLU lets column j pass. The comparison is negated so that NaN does, as in torch.
inline bool passes(Norms norms, float4 centred, uint j) { return !(normalise(norms, centred, j) <= norms.cutoff); }

// Returns `values` in the columns that pass, and 0 in the others.
inline float4 through_relu(Norms norms, float4 centred, float4 values) {
  for (uint j = 0; j < 4; ++j) values[j] = passes(norms, centred, j) ? values[j] : 0.0f;
  return values;
}
