"""PyG's two PointNet++ examples: classify shapes, and segment them into parts."""
