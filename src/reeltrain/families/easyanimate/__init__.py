"""EasyAnimate: V5 and V5.1 in `family`, and V1 to V4 in `older`."""
