"""Reading and writing video and images, as a player shows them."""
