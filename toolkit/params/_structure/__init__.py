"""What a model holds: parameter counts, the parameter tree, and the summary."""
