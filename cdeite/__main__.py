"""`python -m cdeite`."""

from cdeite.cli import main

main()
