"""Converts other trainers' launch scripts and configs to recipes."""
