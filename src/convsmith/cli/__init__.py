"""The command line: arguments in, one call of the API, text out."""
