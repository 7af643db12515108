"""The link step: a kernel's built targets become one object file and one shared library."""
