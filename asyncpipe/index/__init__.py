"""Where the blocks of files are, keeping that on disk, and reading blocks in a shuffled order."""
