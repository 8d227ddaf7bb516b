"""Names of the package's temporary files and directories.

Each starts with a prefix that no user would choose, which is the proof that the package may delete or overwrite it.
"""

import os

import xxhash

RESERVED_PREFIX = ".rllib_restore_fix."
STAGING = f"{RESERVED_PREFIX}staging"
INCOMING = f"{RESERVED_PREFIX}incoming"
INCOMPLETE_MARKER = f"{RESERVED_PREFIX}incomplete"
DELETING = f"{RESERVED_PREFIX}deleting"
LEASE = f"{RESERVED_PREFIX}lease"
TEMPORARY = f"{RESERVED_PREFIX}temporary"


def make_sibling_name(reserved_name: str, name: str) -> str:
    """Return the variant of `reserved_name` that belongs to the entry `name` of the same directory.

    It is deterministic, so a retry finds what a killed process left, and its length does not depend on `name`.
    """
    return f"{reserved_name}.{xxhash.xxh3_64_hexdigest(os.fsencode(name))}"
