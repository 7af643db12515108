"""Runs the scalar body of a kernel on several lanes at once. CPU and GPU schedules are both written with this."""
