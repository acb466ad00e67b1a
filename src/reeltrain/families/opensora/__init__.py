"""Open-Sora-Plan v1.2, and the built-in sizes of its network."""
