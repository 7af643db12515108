"""Commands for those who work on kernel-farm. They are not installed with it."""
