"""Reads the shell commands out of the manual's page on deployment, so that the tests type what a reader would."""

import re
import subprocess

from tests.support import ROOT


def command_with(words):
    """Return the one command that holds these words."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/serving/deployment.md").read_text(), re.DOTALL | re.M)
    (command,) = [line for line in "".join(blocks).replace("\\\n", "").splitlines() if words in line]
    return command


def shell(command, folder, **environment):
    return subprocess.run(
        ["bash", "-ec", command], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
