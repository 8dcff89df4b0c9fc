"""Running a command: in this process where that saves importing torch again, or else in one of its own."""

import os
import subprocess

from typer.testing import CliRunner

from batchwire_server.cli.commands import app
from tests.support import ROOT, batchwire_command, warm


def invoke(*arguments, env=None):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False).stdout


def run(*arguments, env=None, cwd=ROOT):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    with warm.popen(batchwire_command(*arguments), env={**os.environ, **(env or {})}, **options) as process:
        try:
            stdout, stderr = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def has_no_controls(output):
    return all(character.isprintable() or character in "\n\t" for character in output)
