"""The compiler: a source, a target and options go in, and artifacts come out. It runs only in a compile process.

Start with `pipeline.py`, which lists the stages. A program passes through the folders in this order: `frontend`,
`fusion`, `kernels`, `memory`, `schedules`, `backends`, `host`. All of them build on `ir` and `tools`.
"""
