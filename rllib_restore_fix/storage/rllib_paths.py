"""The names of the files and directories that RLlib writes in a checkpoint."""

CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
LEARNER_DIRECTORY = "learner_group/learner"
MODULES_DIRECTORY = f"{LEARNER_DIRECTORY}/rl_module"
POLICY_STACK_DIRECTORY = "policies"
TF_LEARNER_DIRECTORY = "learner"
ALGORITHM_FILE, POLICY_FILE, METADATA_FILE = "algorithm_state.pkl", "policy_state.pkl", "rllib_checkpoint.json"
