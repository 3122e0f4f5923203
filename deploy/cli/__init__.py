"""The `polyrank` command and its subcommands."""
