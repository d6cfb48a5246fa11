"""From scored rows to metrics with confidence intervals: `statistics`, then `intervals`, then `metrics`."""
