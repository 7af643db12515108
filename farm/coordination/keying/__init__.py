"""Turns shards into cache keys, and finds out what the cache knows about those keys.

Builds and lookups share these steps, in this order:

    canonical_forms.py  source bytes -> the digest of the canonical IR
    parts.py            that digest, the target, the options and the toolchain -> the parts of a key
    keyed_shards.py     keys -> hits, known failures and misses
    lookup.py           all three steps at once, for a caller that compiles nothing
"""
