"""The ways to compute a derivative that the planner chooses from."""
