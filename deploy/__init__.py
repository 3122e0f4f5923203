"""Ways to run Polyrank: settings, the CLI, the Serve builder, offline use and `polyrank bench`."""
