"""Making videos with a model."""
