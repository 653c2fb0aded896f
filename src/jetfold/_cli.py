"""The `jetfold` command: its flags and its exit statuses."""

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jetfold._bench.bench import bench
from jetfold._bench.compare import compare
from jetfold._bench.errors import InputError

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.removeprefix("-").isdecimal() or abs(int(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected an integer of 64 bits, not {text!r}")
    return int(text)


def _fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a fraction, such as 0.1 for 10%, not {text!r}")
    return value


def _optional_path(text: str) -> Path | None:
    """As in PyTorch's scripts, an empty name means no file."""
    return Path(text) if text else None


def _add_bench_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what to run").add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a Python file whose workload(device) returns a scalar function and its inputs",
    )
    add("--list", action="store_true", help="list the workloads, and run none")
    add(
        "--model-filter",
        default="",
        metavar="NAMES",
        help="models or families, separated by commas (default: the files, or else the family "
        "'models')",
    )
    add("--task-filter", default="", metavar="NAMES", help="keep only these tasks")
    add("--backend-filter", default="", metavar="NAMES", help="keep only these back ends")
    add("--run-slow-tasks", action="store_true", help="run all of each model's tasks")
    add("--backward", action="store_true", help="add the backward pass to an operator or product")
    add("--jit", action="store_true", help="add the back end jetfold-jit")
    add("--size", choices=("small", "full"), default="small", help="the inputs (default: small)")

    add = command.add_argument_group("how to measure").add_argument
    add("--num-iters", type=_count, default=10, metavar="N", help="samples (default: 10)")
    add("--num-threads", type=_count, metavar="N", help="threads (default: one for each core)")
    add(
        "--gpu",
        type=int,
        default=-2,
        metavar="INDEX",
        help="the CUDA device; -1 is the CPU, and the default, -2, is GPU 0 if there is one",
    )
    add("--seed", type=_seed, default=0, help="seeds weights, data and dropout (default: 0)")
    add("--profile", action="store_true", help="record time and calls by kernel")

    add = command.add_argument_group("what to write").add_argument
    add(
        "--output",
        type=_optional_path,
        action="append",
        default=[],
        metavar="FILE",
        help="full results if it ends in .json, else PyTorch's table; may be repeated",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the comparison (.png, .svg or .pdf)")
    add("--trace", type=Path, metavar="FOLDER", help="profile, and save each cell's Chrome trace")


def _add_compare_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--before", type=Path, default="before.txt", metavar="FILE", help="default: before.txt")
    add("--after", type=Path, default="after.txt", metavar="FILE", help="default: after.txt")
    add("--output", type=_optional_path, metavar="FILE", help="also write the report here")
    add(
        "--threshold",
        type=_fraction,
        default=0.1,
        metavar="FRACTION",
        help="the slowdown that is tolerated (default: 0.1)",
    )


def command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jetfold", description="Measure derivatives in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for run, add_flags, purpose in (
        (bench, _add_bench_flags, "time jetfold beside its peers, and check that they agree"),
        (compare, _add_compare_flags, "compare two runs; exit with 1 if the second regressed"),
    ):
        command = commands.add_parser(
            run.__name__, help=purpose, description=purpose, allow_abbrev=False
        )
        command.set_defaults(run=run)
        add_flags(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = command_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console can encode an arrow
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return BROKEN_PIPE
    except (InputError, OSError) as error:
        print(f"jetfold {options.command}: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(f"jetfold {options.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
    return status
