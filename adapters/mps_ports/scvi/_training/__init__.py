"""The training loop, which runs any model's fused step under Lightning."""
