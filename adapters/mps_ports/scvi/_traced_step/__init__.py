"""The training step of any model of scvi-tools: upstream's own code, traced, fused and replayed."""
