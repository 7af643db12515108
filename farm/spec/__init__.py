"""Plain data that the other folders share: kernels, settings and the status of jobs."""
