"""The loop, validation, and the wiring of a run."""
