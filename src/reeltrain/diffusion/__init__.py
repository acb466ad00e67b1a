"""Objectives: pure maths with no I/O."""
