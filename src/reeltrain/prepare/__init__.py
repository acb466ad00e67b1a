"""Turns raw footage into a dataset: shots, crops, scores and captions."""
