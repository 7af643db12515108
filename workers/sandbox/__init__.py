"""Runs the compiler in child processes, each with a deadline and a memory cap.

    caller (guard, fork_client) -> fork server (fork_server, compile_server) -> compile process -> lld

MLIR and LLVM can abort, hang or exhaust memory, so they never run in the caller's process. The fork server imports them
once, which makes a new compile process cost milliseconds. Start at `guard.GuardedCompiler`.
"""
