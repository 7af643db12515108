"""The client's side of CUDA C++: finds the headers that each shard reads, which needs no compiler. See `front_end.py`.

`source_tree.py` says which files may be included and what the compiler calls them. `includes.py` follows a source's
directives, with `directives.py` to parse them, `macros.py` to expand them and `conditions.py` to evaluate an `#if`.
"""
