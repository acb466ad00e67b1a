"""LTX-Video 0.9, on the stock forward pass of diffusers."""
