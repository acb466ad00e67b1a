"""A dataset of latents and text, which stands in for the footage and for the encoders."""
