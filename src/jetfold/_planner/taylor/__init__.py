"""The Taylor pass: some differential operators, applied to every node of a function."""
