"""What changed between two sets of parameters."""
