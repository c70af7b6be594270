"""The `bese` command: one module for each subcommand, which only parses and prints."""
