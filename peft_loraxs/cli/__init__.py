"""The `loraxs` command. Each command is a dataclass whose fields are its flags and whose docstring is its help."""
