"""Text on pictures: fonts, rendering, and where labels go."""
