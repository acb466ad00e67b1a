"""Train video diffusion transformers."""
