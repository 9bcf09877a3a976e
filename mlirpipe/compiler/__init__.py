"""The driver: from a captured model, or a module of linalg, to a program."""
