"""The results as the commands print them."""
