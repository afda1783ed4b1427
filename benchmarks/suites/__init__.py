"""One module or package a suite, found by its presence here. Each has a list `ROWS`."""
