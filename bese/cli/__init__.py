"""The `bese` command. Read main.py first. Each subcommand has a module, which only parses and prints."""
