"""EasyAnimate V5.1 and V5, and the built-in sizes of the same network."""
