"""`python -m frnn` is the `frnn` command."""

import sys


def run(*first: str) -> None:
    """Run the command line, after the arguments `first`.

    `python -m` looks for modules in the working folder before anywhere else. That folder may have
    come from someone else, so it goes last, where it cannot stand in for a library.
    """
    if not sys.flags.safe_path:
        sys.path.append(sys.path.pop(0))
    from frnn.cli import main

    main([*first, *sys.argv[1:]])


if __name__ == "__main__":
    run()
