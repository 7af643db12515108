"""Makes a server the shared store of other compilers' caches. All of this runs in the user's process.

`sharing.py` has the public functions. `remote_store.py` is the client, which `farm/triton_cache.py` uses too. The
`jax_` and `inductor_` modules connect it to those frameworks, and `machine.py` supplies what their keys leave out.
"""
