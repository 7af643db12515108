"""`farm cache export` and `import`: a cache, or a part of it, as one ZIP file.

Start with the format in `contents.py`.
"""
