"""Measuring how like real clips a set of videos is."""
