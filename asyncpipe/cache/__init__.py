"""`cache()`: the stage, where it keeps a pass, and how it knows that the pass still holds."""
