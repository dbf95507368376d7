"""One module per subcommand, with a `run_command`. Heavy imports are lazy, so that `--help` is fast."""
