"""The REST routes. Each module has a `router` for one kind of resource, which `api.rest.app` includes.

A route's docstring is its description in /openapi.json.
"""
