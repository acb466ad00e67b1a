"""Reads the commands of a shell script without running anything."""
