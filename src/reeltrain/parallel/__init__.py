"""The devices that a run uses."""
