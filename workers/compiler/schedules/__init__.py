"""Schedules, which turn one kind of kernel into loops for a CPU or a GPU."""
