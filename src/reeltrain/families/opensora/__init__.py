"""Open-Sora-Plan v1.2, and its U-shaped variant UDiT."""
