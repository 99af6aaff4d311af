// What all kernels of the mapping model share. docs/development.md has the maths and a glossary.
//
// The mean count of spot s and gene g is
//   detection[s] * (sensitivity[g] * dot(abundance[s], signature[g]) + background[batch of s, g]).
// That is the dot product of two vectors, with a column for each cell type and one for the background:
//   the spot's factors: detection[s] * (abundance[s], 1)
//   the gene's factors: (sensitivity[g] * signature[g], background[batch of s, g])
// The macro COLUMNS is the length of such a vector. It is a multiple of 4, and unused types are zero.

constant constexpr uint kMaxTypes = COLUMNS - 2, kBackgroundColumn = COLUMNS - 2;
// A spot's gradient in its factors carries a part of the log-likelihood in this column.
constant constexpr uint kLastColumn = COLUMNS - 1;
// This is added to every mean, so that padding, whose factors are zero, divides by no zero.
constant constexpr float kTinyMean = 1e-20f;

// The model's sizes, and where each site starts in the flat vectors.
struct Layout {
  uint spots, genes, types, groups;
  uint cells, groups_per_spot, loadings, abundance, detection, sensitivity, background, dispersion, detection_mean;
};

inline Layout read_layout(device const uint* at) {
  return {at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10], at[11], at[12]};
}
