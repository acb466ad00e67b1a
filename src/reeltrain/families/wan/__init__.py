"""Wan 2.1 and 2.2, and the built-in sizes of the same network."""
