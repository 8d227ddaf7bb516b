"""Constants that several layers share."""

ALGORITHM_NAMES = (
    "APPO", "BC", "CQL", "DQN", "DreamerV3", "IMPALA", "IQL", "MARWIL", "PPO", "SAC", "TQC",
)  # fmt: skip
"""The RLlib algorithms that have a `Restorable` class."""
CONFIG_SCRIPT_ATTRIBUTE = "__config_script__"
"""The global of the main module that has its path, if it is a Python config file of the command line."""
