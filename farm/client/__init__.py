"""The client's side of the REST interface.

Start with `client.py`, the public `Client`. `remote_farm.py` extends it for builds, and `transport.py` does the HTTP.
"""
