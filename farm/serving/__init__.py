"""What only a server does: its background loops, its health, its tokens and its place among other servers.

Start with `service.py`, which the REST routes and the dashboard call.
"""
