"""Decides where each buffer lives: ownership, reuse, donation and results."""
