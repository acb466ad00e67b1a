"""The training step, and the terms of its loss."""
