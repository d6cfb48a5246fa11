"""What one model does on one task under one condition: `evidence`, then `rules`, then `sentences`."""
