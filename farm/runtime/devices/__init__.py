"""The devices that a program runs on: the CPU, CUDA and HIP GPUs, and the simulator."""
