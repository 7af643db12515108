"""Schedules for GPUs: grids, blocks and shared memory."""
