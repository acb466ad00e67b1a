"""Datasets in shards: finding them, indexing each once, and their items as columns."""
