"""The exception of the pools. It is kept apart so that a command can start a compiler before it imports them."""


class PoolFault(Exception):
    """The pool cannot compile, through no fault of any source."""
