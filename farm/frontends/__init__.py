"""Front ends, which run on the client and turn a framework's objects into source bytes. `compile_api.py` picks one."""
