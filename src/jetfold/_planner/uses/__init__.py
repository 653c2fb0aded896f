"""Use analysis: which combinations of a derivative's entries the program reads."""
