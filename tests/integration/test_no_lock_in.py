"""The package patches nothing, needs nothing at import, and its checkpoints do not need it."""

import subprocess
import sys
import textwrap

from support.processes import build_environment
from support.scenarios import make_sac_config
from support.training import build_algorithm, hash_weights, train_iterations


def run_python(code, *arguments, address=None):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    process = subprocess.run(command, env=build_environment(address), capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout.splitlines()[-1]


def test_importing_the_package_or_its_cli_loads_no_framework_and_changes_nothing():
    code = """
        import logging, os, signal, sys
        get_state = lambda: (dict(os.environ), list(logging.root.handlers), [*map(signal.getsignal, (2, 15))])
        before = get_state()
        import rllib_restore_fix.cli.main, rllib_restore_fix.serialization.bundle
        print(before == get_state(), sorted({"ray", "torch", "tensorflow", "gymnasium"} & sys.modules.keys()))
    """
    assert run_python(code) == "True []"


def test_no_attribute_of_a_ray_module_or_class_changes(cluster, tmp_path):
    code = """
        import sys, types
        from ray import tune
        from ray.experimental import tqdm_ray
        from ray.rllib.algorithms.sac import SACConfig

        def train_save_and_restore(algorithm):
            algorithm.train()
            algorithm.save(sys.argv[1])
            algorithm.restore(sys.argv[1])

        def list_attributes():
            modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "ray"]
            classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
            parents = modules + [cls for cls in classes if cls.__module__.startswith("ray.")]
            return {(id(o), o.__name__, name): value for o in parents for name, value in vars(o).items()}

        config = SACConfig().environment("Pendulum-v1").training(replay_buffer_config={"capacity": 500})
        train_save_and_restore(config.build_algo())  # Ray fills its caches on first use.
        tqdm_ray.instance()  # Ray creates this singleton when a worker first prints.
        before = list_attributes()
        from rllib_restore_fix import RestorableSAC, from_checkpoint
        train_save_and_restore(RestorableSAC(config))
        restored, after = from_checkpoint(sys.argv[1]), list_attributes()
        parents = {key[0] for key in before}
        changed = [key[1:] for key, value in after.items() if key[0] in parents and before.get(key, after) is not value]
        # Importing a submodule adds it to its package, and pickle caches a class's slot names.
        caches = ("__slotnames__", "__warningregistry__")
        print([key for key in changed if ".".join(key) not in sys.modules and key[1] not in caches])
        for obj in (restored, restored.env_runner, restored.learner_group, restored.learner_group._learner):
            assert not [name for name in vars(obj) if isinstance(getattr(type(obj), name, 0), types.FunctionType)]
    """
    assert run_python(code, tmp_path, address=cluster) == "[]"


def test_stock_rllib_loads_a_full_state_checkpoint_without_this_package(cluster, tmp_path):
    algorithm = build_algorithm(make_sac_config())
    train_iterations(algorithm, 2)
    algorithm.save(tmp_path)
    code = """
        import hashlib, sys

        class ImportBlocker:
            def find_spec(self, name, *args):
                if name.startswith("rllib_restore_fix"):
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, ImportBlocker())
        import numpy as np, tree
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.algorithms.sac import SAC
        from ray.rllib.core.rl_module.rl_module import RLModule

        built = Algorithm.from_checkpoint(sys.argv[1])
        restored = SAC(built.config)
        restored.restore(sys.argv[1])
        module = RLModule.from_checkpoint(sys.argv[1] + "/learner_group/learner/rl_module/default_policy")
        weights = restored.learner_group.get_weights()
        assert all(np.array_equal(value, weights["default_policy"][key]) for key, value in module.get_state().items())
        digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in tree.flatten(weights))).hexdigest()
        print(type(built).__name__, digest, restored.train()["training_iteration"])
    """
    assert run_python(code, tmp_path, address=cluster) == f"SAC {hash_weights(algorithm)} 3"
