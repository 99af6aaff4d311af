"""The ``mps-ports`` command. It uses argparse, because typer is not part of the base install."""

import argparse
import sys

from ._cli.doctor import examine
from ._cli.run import run_program
from ._core.patching import PORTS

_RUN_USAGE = "mps-ports run [--cuda [--float32]] [--only PORT] (SCRIPT | COMMAND | -m MODULE) [ARGS]"


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command line."""
    top = argparse.ArgumentParser(prog="mps-ports", description="Scientific PyTorch models on Apple GPUs.")
    commands = top.add_subparsers(dest="command", required=True)

    about = "Report on this machine, the kernels and torch's known bugs. It sends nothing anywhere."
    exits = "The exit code is 0 if there is no problem, and 1 if there is."
    doctor = commands.add_parser("doctor", help="report on this machine", description=about, epilog=exits)
    doctor.add_argument("--full", action="store_true", help="also test the GPU under load; try and time each port")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")

    about = "Run a Python program with no edit. Each framework is patched when the program imports it."
    order = "Our options come first. Everything after the program's name is passed to the program."
    run = commands.add_parser(
        "run", help="run a program with the ports", description=about, epilog=order, allow_abbrev=False
    )
    run.usage = _RUN_USAGE
    run.add_argument("--cuda", action="store_true", help='make the program\'s "cuda" mean mps, if there is no CUDA')
    run.add_argument("--float32", action="store_true", help="with --cuda, round float64 tensors that go to the GPU")
    only = f"patch only this port, which is one of {', '.join(PORTS)}; may be repeated"
    run.add_argument("--only", action="append", choices=list(PORTS), metavar="PORT", help=only)
    run.add_argument("-m", dest="module", action="store_true", help="the program is a module, as for python -m")
    program = "a script, an installed command or a module, and its own arguments"
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help=program)
    return top


def main() -> None:
    """Run the command."""
    options = parser().parse_args()
    if options.command == "doctor":
        try:
            sys.exit(0 if examine(full=options.full, as_json=options.json) else 1)
        except KeyboardInterrupt:
            sys.exit(130)
    if not options.script:
        sys.exit(f"Error: Name a script, a command or a module: {_RUN_USAGE}")
    if options.float32 and not options.cuda:
        sys.exit(f"Error: --float32 needs --cuda: {_RUN_USAGE}")
    run_program(options.script, is_module=options.module, only=options.only, cuda=options.cuda, float32=options.float32)


if __name__ == "__main__":
    main()
