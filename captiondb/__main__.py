"""`python -m captiondb`, which is the same as the `captiondb` command."""

from captiondb.cli import main

if __name__ == "__main__":
    main()
