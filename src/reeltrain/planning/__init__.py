"""What a run will need, worked out before any weights are loaded."""
