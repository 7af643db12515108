"""Writing to the file system: atomic changes to a file or a folder, a kernel's output folder, and scratch space."""
