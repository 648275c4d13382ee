"""Linux, with no decisions."""
