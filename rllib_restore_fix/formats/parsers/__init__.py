"""Parsers that return plain data. None runs stored code, or imports Ray, torch or TensorFlow."""
