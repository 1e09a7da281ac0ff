"""The `budwood` command. A command's module imports what it needs only when the command runs."""

from budwood.cli.app import main

__all__ = ["main"]
