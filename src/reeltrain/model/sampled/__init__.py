"""The sampled attention gradient: an exact forward pass, and a backward pass on a random share of its blocks."""
