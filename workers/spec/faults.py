"""Apart from the pools, so that a compiler can be started before their imports."""


class PoolFault(Exception):
    """The pool cannot compile, through no fault of any source."""
