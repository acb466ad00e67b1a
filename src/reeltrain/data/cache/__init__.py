"""Encoded tensors and remembered file facts on disk, shared between runs."""
