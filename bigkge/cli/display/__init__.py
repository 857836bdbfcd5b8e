"""The commands' terminal output, with one module for each kind of result. Users' names are printed as plain text."""
