"""The packed GPU check, which runs and times built kernels on a machine that has a GPU but no compiler."""
