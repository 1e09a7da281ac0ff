"""`python -m budwood`."""

from budwood.cli import main

main()
