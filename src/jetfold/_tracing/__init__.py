"""Running the user's function on placeholders, and turning what it did into a graph."""
