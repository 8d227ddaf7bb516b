"""The state of the Learner stack: RLModules, Learners and EnvRunners."""
