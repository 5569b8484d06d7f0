"""The `vllm-lora-compat` command."""

import argparse
import sys
from collections.abc import Sequence

from vllm_lora_compat import __version__
from vllm_lora_compat.cli import patch


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for success and 1 for a problem found. Misuse exits with 2."""
    parser = argparse.ArgumentParser(
        prog="vllm-lora-compat", description="Tools for the vllm-lora-compat plugin."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("patch", help="let vLLM 0.5.4, which has no plugin loader, load the plugin")
    command.add_argument("action", choices=("apply", "revert"))
    options = parser.parse_args(arguments)
    try:
        print(patch.run(revert=options.action == "revert"))
    except patch.PatchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
