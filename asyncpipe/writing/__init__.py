"""`write`: a pipeline into parts, each committed together with the pipeline's state."""
