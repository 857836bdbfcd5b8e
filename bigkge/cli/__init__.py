"""Argument parsing, error reporting and terminal output for the commands."""
