"""The devices that a program runs on: the CPU, CUDA and HIP GPUs, and the simulator.

Start at `device.py`, which says what a call needs of any device. `cpu.py`, `gpu.py` and `simulator.py` provide it. The
other files serve `gpu.py`: they bind the vendors' drivers, and share tensors with other libraries through DLPack.
"""
