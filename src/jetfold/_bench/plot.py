"""The comparison as a picture."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from jetfold._bench.errors import InputError
from jetfold._bench.outputs import write_atomically
from jetfold._bench.report import OURS, contests, fastest_peer
from jetfold._bench.results import OK, Cell

_SUFFIXES = (".png", ".svg", ".pdf")
_PEER_MARKERS = "s^vP*X<>"


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: install it, or jetfold's extra 'bench'")


def plot(measured: Sequence[Cell], title: str, path: Path) -> None:
    """A row for each task, and a mark for each back end at its speed relative to the best peer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    labels = []
    marks: dict[str, list[tuple[float, int]]] = {}
    for row, cells in enumerate(contests(measured)):
        finished = [cell for cell in cells if cell.status == OK]
        peer = fastest_peer(cells)
        labels.append(f"{cells[0].model} {cells[0].task}{'' if peer else ' (no peer ran)'}")
        for cell in finished:
            speed = (peer or finished[0].median) / cell.median
            marks.setdefault(cell.backend, []).append((speed, row))

    figure = Figure(figsize=(9, 2 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for index, (backend, points) in enumerate(marks.items()):
        speeds, rows = zip(*points, strict=True)
        if backend in OURS:
            colour, marker = (("tab:blue", "o"), ("tab:orange", "D"))[OURS.index(backend)]
            axes.scatter(speeds, rows, label=backend, color=colour, marker=marker, zorder=3)
        else:
            marker = _PEER_MARKERS[index % len(_PEER_MARKERS)]
            axes.scatter(speeds, rows, label=backend, marker=marker, fc="none", ec="dimgray")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("speed relative to the fastest peer (right is faster; a failure has no mark)")
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    axes.set_title(title, fontsize=9)
    if marks:
        figure.legend(loc="outside upper center", ncols=len(marks), frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=120)
    write_atomically(path, picture.getvalue())
