"""The autotuner and the report, both fed by the meters of a run."""
