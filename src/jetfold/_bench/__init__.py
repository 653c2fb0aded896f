"""The `bench` and `compare` commands. Nothing else in jetfold imports this package."""
