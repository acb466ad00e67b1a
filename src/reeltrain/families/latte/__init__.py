"""Latte (Ma et al. 2024): the class-conditional network, and text-to-video Latte-1."""
