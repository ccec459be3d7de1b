"""torch's private names, a file for each part of torch."""
