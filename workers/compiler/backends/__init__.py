"""The stages of each backend: loops go in, and code for one target comes out.

Each backend has a folder, whose `__init__.py` lists its stages in order; start there. Its class, which says what it
reads and what its key covers, is in `workers/spec/backends`. The loose files hold what several backends share.
`emulation/` is not a backend: it is the extra stage that the option `emulate` adds to NVIDIA's and AMD's.
"""
