"""Turns a folder or a manifest into batches."""
