"""Plain data that the layers above may import: targets, options and messages."""
