"""EasyAnimate V1 to V4."""
