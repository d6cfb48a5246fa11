"""Adds sizes to a sweep by pruning its larger models, and runs their anchor checks. See docs/training.md.

`choosing` says which sizes can be made and which would help most, `jobs` plans the work, and `making` does it.

These words are used throughout:

- A *ladder* is one family's real models, smallest first.
- A *gap* is the range between two neighbours on a ladder. Sizes in it are cut from the larger one, their *parent*.
- A *probe* is a size that is made to be a point on the curves.
- An *anchor* is cut to the size of a real model, which it should match if the way of cutting can be trusted.
- A *twin* has a probe's size and parent, but is cut another way. Twins stand in for an anchor above the gap.
"""
