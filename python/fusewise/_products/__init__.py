"""The functions that hold a matrix product: Python over torch's products and our ops."""
