"""Reads each dataset layout into records."""
