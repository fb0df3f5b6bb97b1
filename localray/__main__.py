"""`python -m localray`."""

from localray.cli.main import main

if __name__ == "__main__":
    main(prog_name="localray")
