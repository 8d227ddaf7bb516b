"""One module per command.

`--help` imports all of them, and `inspect`, `verify` and `diff` must work without Ray or torch. Modules that import
either are therefore imported inside the functions that use them, after `require_supported_ray`.
"""
