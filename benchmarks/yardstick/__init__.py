"""The static yardstick: our GPU kernels' machine code beside Triton's, on a machine that has no GPU.

`cases` lists the programs and `compiling` builds them with both compilers. `sass` and `amdgcn` decode the machine code
into the instructions of `warps`, which follows a warp through a kernel. `main_loop` counts what the busiest loop does.
"""
