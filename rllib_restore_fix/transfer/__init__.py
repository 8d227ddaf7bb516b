"""Copies a recorded policy into a running one, across frameworks and API stacks."""
