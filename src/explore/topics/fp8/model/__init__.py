"""FP8 recipes simulated through a whole language model."""
