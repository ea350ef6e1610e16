"""`python -m fpsim`."""

from fpsim.cli.main import main

if __name__ == "__main__":
    main()
