"""What the ports of convolutional networks share: our layers, and fused inference."""
