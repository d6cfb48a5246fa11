"""Presents a stored sweep: as a page, in the terminal, as data frames, as a paper's files or as a bundle."""
