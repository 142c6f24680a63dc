"""What the tests share: the table of ops, the oracle, error bounds and layouts."""
