"""A short campaign, with the faults that no other test brings on a cluster."""

import subprocess
import sys

import pytest

from tests.support import ROOT, need_program

# The two faults of the bucket are far apart, since the second cannot start until the first has ended.
FAULTS = "kill-worker fill-disk stall-database kill-node kill-client kill-server kill-head cut-bucket"


def test_a_short_campaign_loses_no_job_hangs_none_and_changes_no_byte():
    for program in ("initdb", "minio"):
        need_program(program)
    if subprocess.run([need_program("unshare"), "-rm", "true"]).returncode:
        pytest.skip("a small disk takes a mount namespace")
    arguments = ["--shards", "480", "--nodes", "2", "--only", *FAULTS.split()]
    done = subprocess.run(
        [sys.executable, "-m", "tests.campaign", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, "fault 1: kill-worker" in done.stdout) == (0, True), done.stdout + done.stderr
