"""C++ for graphs of tiny tensors on the CPU, with each entry as a variable of its own.

Inductor vectorises along a tensor's last axis and calls a library for each product. With 3 × 3
matrices at many points, or a state of 4 numbers over many steps, both cost more than the arithmetic
does. Here one point's graph is written out as scalar statements. A vector's lanes are then points,
and the loop over steps is in the same function.
"""
