"""MiniMax-H3: video with sound."""
