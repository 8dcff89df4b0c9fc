"""docs/libraries.md names the versions that tests/ecosystem runs with."""

import re

from tests.support import ROOT

PACKAGES = {"PyG": "torch-geometric", "OpenCV": "opencv-python-headless", "PyAV": "av"}


def test_the_versions_are_the_pinned_ones():
    pins = dict(re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / ".ci/constraints-ecosystem.txt").read_text().lower()))
    listed = re.findall(r"(?m)^\| (\S+) \| (\d[\d.]+) \|", (ROOT / "docs/libraries.md").read_text())
    assert len(listed) > 10
    for library, version in listed:
        assert f"{pins[PACKAGES.get(library, library.lower())]}.".startswith(f"{version}."), library
