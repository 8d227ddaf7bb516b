"""Saves the state of users' objects as a difference from their state after construction.

`baseline` records the object graph once an algorithm is built, `capture` compares it with the current graph, and
`restore` applies that difference to objects that were built normally. `objects` has the rules for each type.
"""
