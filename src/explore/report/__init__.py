"""Stored runs as pages and tables. Private: the command line is the interface."""
