"""What a sweep would cost and could find, worked out without loading any weights."""
