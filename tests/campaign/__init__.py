"""A large build under random faults. `python -m tests.campaign --help` says how to run it."""
