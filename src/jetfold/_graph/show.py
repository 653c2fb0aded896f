"""A graph as text, one node to a line:

v0: float32[8, 3] = leaf()
v1: float32[8] = sum(v0, dim=(1,))  # model.py:12
return v1
"""

from jetfold._graph.node import Node, Type
from jetfold._graph.primitive import Nodes
from jetfold._graph.walk import ancestors

_LONGEST_PARAMETER = 48


def show(outputs: Nodes) -> str:
    """Nodes are numbered by their place, so that the same graph always gives the same text."""
    names: dict[Node, str] = {}
    lines, shown = [], None
    for node in ancestors(outputs):
        names[node] = f"v{len(names)}"
        operands = [names[arg] for arg in node.args]
        operands += [f"{name}={_parameter(value)}" for name, value in node.params.items()]
        types = ", ".join(map(_type, node.parts or [node.type]))
        line = f"{names[node]}: {types} = {node.op.name}({', '.join(operands)})"
        if node.line not in (None, shown):
            line, shown = f"{line}  # {node.line}", node.line
        lines.append(line)
    return "\n".join([*lines, f"return {', '.join(names[node] for node in outputs)}"])


def _type(type: Type) -> str:
    device = "" if type.device.type == "cpu" else f"@{type.device}"
    return f"{_parameter(type.dtype)}[{', '.join(map(_parameter, type.shape))}]{device}"


def _parameter(value: object) -> str:
    if type(value) is tuple:
        text = f"({', '.join(map(_parameter, value))}{',' * (len(value) == 1)})"
    elif type(value).__repr__ is object.__repr__:  # it would show an address
        text = type(value).__name__
    else:
        text = str(value).removeprefix("torch.")
    return text if len(text) <= _LONGEST_PARAMETER else f"{text[: _LONGEST_PARAMETER - 1]}…"
