"""Decides which ops share a kernel, and writes each group as one loop nest."""
