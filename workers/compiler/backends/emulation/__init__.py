"""Emulation runs a GPU target's final code on the simulator, so that it is checked on a machine with no GPU.

PTX, or AMD's optimized LLVM IR, is translated to LLVM IR for the CPU that calls the simulator's runtime. The simulator
backend then builds that like one of its own kernels. Start at `stage`.

What comes after that code is not checked: NVIDIA's assembler, and LLVM's code generation for AMD. An instruction or
an AMD intrinsic with no row in the tables, such as a texture fetch, fails the build with `NotModelled`.

    ptx_syntax, ptx               parse PTX, and translate its registers and control flow
    ptx_instructions              the table of PTX instructions, with helpers in ptx_arithmetic and ptx_threads
    ptx_opcodes                   makes an LLVM function from an opcode and its row of that table
    hopper/                       wgmma, TMA, mbarriers and named barriers, with their own table
    amdgpu, amdgpu_intrinsics     define each AMD intrinsic, from a table of them
    matrix_models                 which lane holds which element, in both vendors' matrix instructions
    values, device                the notation in which both tables are written
"""
