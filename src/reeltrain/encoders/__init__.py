"""Frozen autoencoders and text encoders, which any family can use."""
