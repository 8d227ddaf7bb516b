"""Pickles that one version of a script wrote, loaded by another version. No test starts Ray."""

import io
import pickle
import sys
import textwrap
import types

import pytest
from ray import cloudpickle

from rllib_restore_fix.state.codec import definitions, pickling
from rllib_restore_fix.state.codec.code_resolution import CodeSession, list_stored_code

pytestmark = pytest.mark.any_ray


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Return a function that runs a source text as `__main__` and returns the module."""

    def run(source, version=1, file_name="train.py"):
        source = textwrap.dedent(source).replace("VERSION", str(version))
        module = types.ModuleType("__main__")
        module.__file__ = str(tmp_path / file_name)
        code = compile(source, module.__file__, "exec")
        module.__loader__ = types.SimpleNamespace(get_code=lambda name: code)
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(code, vars(module))
        return module

    return run


@pytest.fixture(params=[pickling.dumps, cloudpickle.dumps], ids=["full_state", "stock"])
def save_script(request, run_script):
    """Return a function that runs a script, and pickles its global `value` as if in another process."""

    def save(source):
        pickled = request.param(run_script(source).value)
        forget_classes()
        return pickled

    return save


def forget_classes():
    for cls in list(definitions._DYNAMIC_CLASS_TRACKER_BY_CLASS):
        if isinstance(cls, type) and definitions.get_module_name(cls) == "__main__":
            cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.pop(
                definitions._DYNAMIC_CLASS_TRACKER_BY_CLASS.pop(cls), None
            )


# In each script, `value()` returns the script's version.
SCRIPTS = {
    "function": "def value(): return VERSION",
    "default": "def value(result=VERSION): return result",
    "lambda": "value = lambda: VERSION",
    "lambda_among_others": "key = lambda item: 0\nvalue = lambda: VERSION",
    "global": "RESULT = VERSION\nvalue = lambda: RESULT",
    "partial": "import functools\ndef get(offset): return VERSION + offset\nvalue = functools.partial(get, 0)",
    "instance": "class Env:\n def __call__(self): return VERSION\nvalue = Env()",
    "subclass": "class Base: pass\nclass Env(Base):\n def __call__(self): return VERSION\nvalue = Env()",
    "inner_class": "class Outer:\n class Env:\n  def __call__(self): return VERSION\nvalue = Outer.Env()",
    "bound_method": "class Env:\n def get(self): return VERSION\nvalue = Env().get",
    "class_method": "class Env:\n @classmethod\n def get(cls): return VERSION\nvalue = Env.get",
    "enum": "import enum\nclass Mode(enum.Enum):\n A = 0\n def __call__(self): return VERSION\nvalue = Mode.A",
    "dataclass": """
        import dataclasses
        @dataclasses.dataclass
        class Env:
            size: int = 0
            def __call__(self): return VERSION
        value = Env()
    """,
    "lambda_in_method": """
        class League:
            def make_mapping(self, offset): return lambda: VERSION + offset
        value = League().make_mapping(VERSION - 1)
    """,
    "nested_function": """
        def make(offset):
            def get(): return VERSION + offset
            return get
        value = make(VERSION - 1)
    """,
    "class_factory": """
        def make(offset):
            class Env:
                def __call__(self): return self.get_VERSION() + offset
                def get_VERSION(self): return VERSION
            return Env
        value = make(VERSION - 1)()
    """,
    "decorated": """
        import functools
        def decorate(function):
            @functools.wraps(function)
            def wrapper(): return function()
            return wrapper
        @decorate
        def value(): return VERSION
    """,
}


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
def test_current_code_runs_with_stored_state(save_script, run_script, source):
    pickled = save_script(source)
    run_script(source, 2)
    value = pickling.loads(pickled)
    assert value() == 2
    assert [name for name in list_stored_code(value) if not name.endswith("get_1")] == []


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
def test_value_that_stock_cloudpickle_loaded_is_updated(save_script, run_script, source):
    pickled = save_script(source)
    run_script(source, 2)
    assert pickling.update_code(pickle.loads(pickled))() == 2


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
def test_stored_code_runs_and_is_listed_without_the_script(save_script, run_script, source):
    pickled = save_script(source)
    script = run_script("RESULT = 5\nunrelated = lambda: 5", file_name="evaluate.py")
    names = set(vars(script))
    value = pickling.loads(pickled)
    assert value() == 1
    assert list_stored_code(value)
    assert set(vars(script)) == names


def test_stored_function_uses_current_globals_and_fills_missing_ones(save_script, run_script):
    pickled = save_script("SCALE, OFFSET = 1, 100\ndef value(): return SCALE + OFFSET")
    script = run_script("SCALE = 2")
    value = pickling.loads(pickled)
    script.SCALE = 3
    assert (value(), list_stored_code(value)) == (103, ["__main__.value"])


def test_removed_method_leaves_no_stored_code(save_script, run_script):
    pickled = save_script("def helper(): pass\nclass Env:\n def removed(self): helper()\nvalue = Env()")
    script = run_script("class Env: pass")
    session = CodeSession()
    with session.activate([]):
        assert type(pickling.loads(pickled)) is script.Env
    assert (session.stored, hasattr(script, "helper")) == ([], False)


def test_ambiguous_lambda_keeps_stored_code(save_script, run_script):
    source = "value = [\nlambda: VERSION,\nlambda: 7]"
    pickled = save_script(source)
    run_script(source, 2)
    value = pickling.loads(pickled)
    assert [function() for function in value] == [1, 7]
    assert list_stored_code(value) == ["__main__.<lambda> (line 2)"]


def test_functions_defined_in_a_loop_keep_their_defaults(save_script, run_script):
    source = "value = []\nfor index in range(2):\n def get(index=index): return index + VERSION\n value.append(get)"
    pickled = save_script(source)
    run_script(source, 10)
    assert [function() for function in pickling.loads(pickled)] == [10, 11]


def test_nested_function_with_other_free_variables_keeps_stored_code(save_script, run_script):
    pickled = save_script("def make(a, b):\n def get(): return a\n return get\nvalue = make(1, 2)")
    run_script("def make(a, b):\n def get(): return b\n return get")
    value = pickling.loads(pickled)
    assert (value(), list_stored_code(value)) == (1, ["__main__.make.<locals>.get"])


@pytest.mark.parametrize("name", ["function", "lambda", "dataclass", "nested_function"])
def test_other_python_loads_only_current_definitions(save_script, run_script, name):
    pickled = save_script(SCRIPTS[name])
    with pickling.reject_pickled_code("another Python"):
        run_script(SCRIPTS[name], 2)
        assert pickling.loads(pickled)() == 2
        run_script("")
        with pytest.raises(pickling.RejectedCodeError, match="another Python"):
            pickling.loads(pickled)


def test_worker_uses_received_and_exported_functions(save_script, run_script, monkeypatch):
    source = """
        class League:
            def make_mapping(self): return lambda: VERSION
        initial = lambda agent: 0
        value = [League().make_mapping(), lambda episode: VERSION]
    """
    pickled = save_script(source)
    script = run_script(source, 2)
    driver_session = CodeSession()
    with driver_session.activate([]):
        pickling.loads(pickled)
    sent, exported = cloudpickle.dumps([script.League, script.initial]), driver_session.export_definitions()
    forget_classes()
    run_script("")
    monkeypatch.setattr(definitions.ray._private.worker.global_worker, "mode", definitions.ray.WORKER_MODE)
    received = pickle.loads(sent)
    for session, expected in [(CodeSession(), [2, 1]), (CodeSession(exported), [2, 2])]:
        with session.activate(received):
            in_method, at_top_level = pickling.loads(pickled)
        assert [in_method(), at_top_level(None)] == expected
        assert len(session.stored) == expected.count(1)


def test_worker_prefers_the_class_in_its_config_to_an_outdated_one(save_script, run_script, monkeypatch):
    pickled = save_script(SCRIPTS["instance"])
    sent = cloudpickle.dumps(run_script(SCRIPTS["instance"], 2).Env)
    forget_classes()
    run_script("")
    monkeypatch.setattr(definitions.ray._private.worker.global_worker, "mode", definitions.ray.WORKER_MODE)
    outdated, config = pickle.loads(pickled), {"env": pickle.loads(sent)}
    with CodeSession().activate([config]):
        assert (outdated(), pickling.loads(pickled)()) == (1, 2)


def test_local_class_in_use_replaces_the_stored_one(save_script, run_script):
    pickled = save_script(SCRIPTS["class_factory"])
    cls = type(run_script(SCRIPTS["class_factory"], 2).value)
    with CodeSession().activate([{"env": cls}]):
        assert type(pickling.loads(pickled)) is cls


def test_closure_value_may_be_a_persistent_id(run_script):
    source = "def make(owner): return lambda: (owner, VERSION)\nowner = object()\nvalue = make(owner)"
    script, stream = run_script(source), io.BytesIO()

    class Pickler(pickling.PortablePickler):
        def persistent_id(self, obj):
            return "owner" if obj is script.owner else None

    class Unpickler(pickling.CheckpointUnpickler):
        def persistent_load(self, name):
            return getattr(script, name)

    Pickler(stream, 5, None).dump(script.value)
    script = run_script(source, 2)
    assert Unpickler(io.BytesIO(stream.getvalue())).load()() == (script.owner, 2)
