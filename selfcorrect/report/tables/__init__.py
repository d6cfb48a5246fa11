"""Tables of text, which the page and the terminal both show."""
