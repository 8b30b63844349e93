"""The command line: `backward-twice run`, `fix` and `doctor`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from backward_twice import __version__
from backward_twice.adapters.commands.importing import OwnImports
from backward_twice.adapters.commands.target import Target, UsageError

_PROGRAM = "[--json FILE] [--html FILE] [--own PACKAGE] [--verbose] (SCRIPT | NOTEBOOK | -m MODULE) [ARGS ...]"
_CHECKS = ("python", "torch", "device", "pictures", "widgets", "files")


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above zero")
    return int(word)


def _add_program(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", metavar="FILE", type=Path, help="also write the findings there")
    command.add_argument("--html", metavar="FILE", type=Path, help="also write a page to share")
    command.add_argument(
        "--markdown", metavar="FILE", type=Path, help="also write a report for a library's authors"
    )
    command.add_argument(
        "--own",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="count an installed package as your code",
    )
    command.add_argument(
        "--verbose", action="store_true", help="also say what trains what, and show every edit"
    )
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="backward-twice", description="Explains and fixes PyTorch's autograd errors."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser(
        "run",
        help="run a script, and explain what goes wrong",
        usage=f"%(prog)s [--no-record] {_PROGRAM}",
        description=(
            "The script runs as `python SCRIPT` would run it, and the recording begins when it "
            "imports torch. Reports go to standard error."
        ),
    )
    running.add_argument("--no-record", action="store_true", help="only explain a crash, after it")
    _add_program(running)
    fixing = commands.add_parser(
        "fix",
        help="try patches on a script, and check their gradients",
        usage=(
            "%(prog)s [--write] [--choose N] [--steps N] [--timeout SECONDS] "
            f"[--allow-write PATH] [--unprotected] {_PROGRAM}"
        ),
        description=(
            "The script runs several times. The exit code is 0 if a patch passed or nothing is wrong, "
            "1 if no patch passed, and 2 if the script could not be examined."
        ),
    )
    fixing.add_argument(
        "--write", action="store_true", help="apply a patch, and keep a copy of the old file"
    )
    fixing.add_argument("--choose", metavar="N", type=_positive, help="which answer to apply")
    fixing.add_argument(
        "--steps",
        metavar="N",
        type=_positive,
        help="backward calls to run past the crash, at least (default: 3)",
    )
    fixing.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_positive,
        default=300,
        help="for each run (default: 300)",
    )
    fixing.add_argument(
        "--allow-write",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help="let the runs really change this file or folder",
    )
    fixing.add_argument(
        "--unprotected",
        action="store_true",
        help="go on without asking where the system cannot protect your files",
    )
    _add_program(fixing)
    check = commands.add_parser(
        "doctor", help="check Python, torch, the device, pictures, widgets and file protection"
    )
    check.add_argument("--only", choices=_CHECKS, help="check one, and be silent if it works")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = _parser().parse_args(arguments)
    try:
        if options.command != "run":  # there it is the script that imports torch
            import backward_twice.capture.torch_version  # noqa: F401  It refuses an old torch.
    except ImportError as error:
        print(f"backward-twice: {error}", file=sys.stderr)
        return 2
    return _command(options, arguments)


def _command(options: argparse.Namespace, arguments: list[str]) -> int:
    if options.command == "doctor":
        from backward_twice.adapters.commands import doctor

        return doctor.run(options.only)
    # Taken from the raw list, because argparse drops a `--` that belongs to the script.
    count = len(options.script) + len(options.module or ())
    words = arguments[len(arguments) - count :]
    name, *rest = (words[1:] if words[:1] == ["--"] else words) or [""]
    target = Target(name, tuple(rest), options.module is not None)
    with OwnImports(target).only():
        from backward_twice.adapters.commands import run
        from backward_twice.adapters.commands.outputs import Outputs, refuse
        from backward_twice.capture.frames import owners
    try:
        forms = {"JSON": options.json, "HTML": options.html, "Markdown": options.markdown}
        outputs = Outputs(target, forms, options.verbose)
        try:
            owners.claim_packages(options.own)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if options.command == "run":
            return run.run(target, outputs, records=not options.no_record)
        with outputs.imports.only():
            from backward_twice.adapters.commands import fix
        chosen = fix.Options(
            options.steps,
            options.timeout,
            options.write,
            options.choose,
            tuple(options.allow_write),
            options.unprotected,
        )
        return fix.fix(target, outputs, chosen)
    except UsageError as error:
        return refuse(error)
