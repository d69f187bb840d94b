"""From the tree that the user built to the one that runs, and where that run starts."""
