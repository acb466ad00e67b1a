"""Experiment trackers.

They use each service's own client. accelerate's wrappers take no video, and they need its global state, which
would choose a device and join the job a second time.
"""
