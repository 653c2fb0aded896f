"""Running a planned program, and joining it to autograd."""
