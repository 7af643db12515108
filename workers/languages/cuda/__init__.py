"""Compiles CUDA C++ device code with NVRTC. Start at `compiler.py`.

`nvrtc.py` calls the library, which sees only the files of `file_view.py`: the shard's headers, the toolchain's, and the
stand-ins for the C library's in `standard_headers.py`. `precompiled.py` spares it parsing them again. `errors.py` reads
its log, and `signatures.py` the symbols.
"""
