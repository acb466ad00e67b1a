"""A small text-to-video model trained from nothing."""
