"""The command line: it parses arguments, calls the libraries and prints their results."""
