"""Commands in Linux namespaces of their own, where this user may make them."""

import os
import shutil
import subprocess


def unshared(kind, trial="true"):
    """The words that run a command in a new `net` or `mount` namespace, or `None` if `trial` fails in one."""
    words = ["unshare", f"--{kind}", *(["--map-root-user"] if os.geteuid() else [])]
    if shutil.which("unshare") and not subprocess.run([*words, "sh", "-ec", trial], capture_output=True).returncode:
        return words
    return None
