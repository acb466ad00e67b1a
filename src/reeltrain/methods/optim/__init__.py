"""Optimizers, schedules, clipping and weight averaging."""
