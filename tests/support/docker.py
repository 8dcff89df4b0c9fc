"""The docker/ folder, and a reader of its compose files."""

import re

import yaml

from tests.support import ROOT

DOCKER = ROOT / "docker"


def services(path):
    """With each variable at its default."""
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", path.read_text()).replace("!override", "")
    return yaml.safe_load(text)["services"]
