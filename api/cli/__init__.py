"""The `farm` and `tf_to_kernel` commands. Start at `main`, which lists the subcommands in `commands/`.

The other modules are what several commands share. Heavy modules are imported inside the functions that need them, so
that a build with nothing to compile starts quickly.
"""
