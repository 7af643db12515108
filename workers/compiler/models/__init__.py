"""Builds a model in pieces, which `workers/spec/plans.py` describes.

`plan.py` cuts it, `pieces.py` compiles one kernel or the host program, and `assembly.py` joins the results. Each of
those is a task of its own on a farm. `whole.py` does them all in this process, and gives the same bytes.
"""
