"""The places where executors run."""
