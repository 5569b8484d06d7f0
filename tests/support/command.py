"""Runs `vllm-lora-compat`."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

from vllm_lora_compat.cli import main


def run(*arguments):
    """In this process. Returns the exit status and standard output."""
    with contextlib.redirect_stdout(output := io.StringIO()):
        status = main([str(argument) for argument in arguments])
    return status, output.getvalue()


def report(command, *arguments):
    status, output = run(command, "--json", *arguments)
    return status, json.loads(output)


def launch(environment, command, *arguments):
    """In a process of its own, for the commands that import the engine."""
    line = [Path(sys.executable).with_name("vllm-lora-compat"), command, "--json", *map(str, arguments)]
    result = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, timeout=600)
    return result.returncode, json.loads(result.stdout)
