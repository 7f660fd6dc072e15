"""The `brigade` command.

A sub-command is a module of `brigade._commands` with the sub-command's name. It has:

    a docstring      whose first line is its summary
    EXAMPLE          command lines for the end of its --help
    add_arguments    which takes its argparse parser
    run              which takes the parsed arguments, and may return an exit status

It reports a user's mistake by raising `brigade.Error` or `OSError`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
import textwrap
from collections.abc import Sequence

from brigade import _commands
from brigade._C import Error


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `brigade ... | head`; Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except Error as error:
        cause = str(error)
    print(f"brigade {arguments.command}: {cause}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    modules = {
        found.name: importlib.import_module(f"{_commands.__name__}.{found.name}")
        for found in pkgutil.iter_modules(_commands.__path__)
    }
    parser = argparse.ArgumentParser(
        prog="brigade",
        description="Tools for data-parallel training with brigade.",
        epilog=_examples("\n".join(m.EXAMPLE.strip().splitlines()[0] for m in modules.values())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in modules.items():
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=_examples(module.EXAMPLE),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _examples(lines: str) -> str:
    return "example:\n" + textwrap.indent(lines.strip(), "  ")
