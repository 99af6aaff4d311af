"""cell2location's part of the training loop: its fused step, and what keeps a long run safe."""
