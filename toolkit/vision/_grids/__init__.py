"""Many images side by side, as one picture or as a figure."""
