"""`python -m distlimit_async` is the `distlimit` command."""

from distlimit_async.cli import main

if __name__ == "__main__":
    main()
