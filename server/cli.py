"""The `wrenserve` command."""

import sys
from argparse import ArgumentParser
from importlib.metadata import version

from engine.config import StartupError
from server import settings
from server.launch import serve


def main() -> None:
    parser = ArgumentParser(prog="wrenserve", description="An inference server for small models.")
    parser.add_argument("--version", action="version", version=version("wrenserve"))
    commands = parser.add_subparsers(dest="command", required=True)
    settings.add_flags(commands.add_parser("serve", help="serve a model over OpenAI's API"))
    arguments = vars(parser.parse_args())
    try:
        match arguments.pop("command"):
            case "serve":
                serve(settings.Settings(**arguments))
    except StartupError as error:
        sys.exit(f"wrenserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
