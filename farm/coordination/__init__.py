"""From a job to its results: keys, the durable queue, and the loops that move it."""
