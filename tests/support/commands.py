"""Running a command: in this process where that saves importing torch again, or else in one of its own."""

import os
import subprocess

from typer.testing import CliRunner

from batchwire_server.cli.commands import app
from tests.support import ROOT, batchwire_command


def invoke(*arguments, env=None):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False).stdout


def run(*arguments, env=None, cwd=ROOT):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(batchwire_command(*arguments), capture_output=True, text=True, cwd=cwd, env=environment)


def has_no_controls(output):
    return all(character.isprintable() or character in "\n\t" for character in output)
