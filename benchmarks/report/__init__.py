"""Turns the JSON in benchmarks/results into the figures of the README and the docs."""
