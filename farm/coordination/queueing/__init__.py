"""The queue of tasks in the index. Start with `queue.py`.

`tasks.py` says what a task is, `lines.py` finds those that are next in a job's line, and `fair_share.py` decides
how many each job gets.
"""
