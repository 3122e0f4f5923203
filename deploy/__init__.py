"""Settings, the command line, the application builder and the benchmark."""
