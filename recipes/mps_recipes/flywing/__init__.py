"""The 3-D Noise2Void tutorial of CAREamics: denoise a stack with nothing but itself to learn from."""
