"""Checkpoints on an S3 server, and runners and learners on another node."""

import contextlib
import itertools
import logging
import os
from collections import Counter

import pyarrow.fs
import pytest
import ray
from ray.cluster_utils import Cluster
from support import policy_scenarios, scenarios
from support.checkpoint_files import NEW, OLD, load, save
from support.commands import run_cli, run_cli_expecting_error
from support.config_files import SMALL_SAC
from support.processes import run_in_new_process
from support.scenarios import make_sac_config
from support.training import build_algorithm, train_and_save, train_iterations
from support.tuning import Tracing, compute_reference_hashes, make_run_config

from rllib_restore_fix import CorruptCheckpointError, SaveError, Tuner, from_checkpoint
from rllib_restore_fix.state.core.workers import LEARNER, RUNNER, call_on_workers
from rllib_restore_fix.state.replay.incremental import items
from rllib_restore_fix.storage import chunks, lease
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.result_log import read_rows


class S3Bucket:
    def __init__(self, port):
        self.requests = []
        self.options = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        self.filesystem = pyarrow.fs.FileSystem.from_uri(self.make_uri("x") + "&allow_bucket_creation=true")[0]
        self.filesystem.create_dir("bucket")

    def make_uri(self, path):
        return f"s3://key:secret@bucket/{path}?{self.options}"


@pytest.fixture(scope="module")
def s3():
    # Imported here, because the TensorFlow environment collects this file and has no moto.
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    bucket, application = S3Bucket(server.get_host_and_port()[1]), server._server.app

    def record_request(environment, start_response):
        bucket.requests.append((environment["REQUEST_METHOD"], environment["RAW_URI"]))
        return application(environment, start_response)

    server._server.app = record_request
    yield bucket
    server.stop()


class RecordingHandler(pyarrow.fs.FileSystemHandler):
    """Delegates to `filesystem` and records each modifying call. Raises once `max_changes` have been recorded."""

    def __init__(self, filesystem):
        self.filesystem, self.changes, self.max_changes = filesystem, [], None

    def __eq__(self, other):
        return self is other

    def forward_call(self, name, *arguments, **options):
        if self.max_changes is not None and len(self.changes) >= self.max_changes:
            raise OSError("connection lost")
        if name != "create_dir":
            self.changes.append((name, arguments[0]))
        return getattr(self.filesystem, name)(*arguments, **options)

    def get_type_name(self):
        return "recording"

    def normalize_path(self, path):
        return path

    def get_file_info(self, paths):
        return self.filesystem.get_file_info(paths)

    get_file_info_selector = get_file_info

    def open_input_stream(self, path):
        return self.filesystem.open_input_stream(path, compression=None)

    def open_input_file(self, path):
        return self.filesystem.open_input_file(path)

    def create_dir(self, path, recursive):
        self.forward_call("create_dir", path, recursive=recursive)

    def open_output_stream(self, path, metadata):
        return self.forward_call("open_output_stream", path, compression=None)

    def delete_dir(self, path):
        self.forward_call("delete_dir", path)

    def delete_file(self, path):
        self.forward_call("delete_file", path)

    def move(self, source, destination):
        # An object store has no atomic rename.
        self.forward_call("copy_file", source, destination)
        self.forward_call("delete_file", source)

    def copy_file(self, source, destination):
        self.forward_call("copy_file", source, destination)

    delete_dir_contents = delete_root_dir_contents = open_append_stream = None


def test_checkpoint_on_s3_resumes_exactly_by_uri_and_by_filesystem(cluster, s3):
    expected = train_iterations(train_and_save(make_sac_config(), s3.make_uri("by-uri")), 1)
    assert train_iterations(from_checkpoint(s3.make_uri("by-uri")), 1) == expected
    assert train_iterations(from_checkpoint("bucket/by-uri", s3.filesystem), 1) == expected


def test_s3_copies_unchanged_chunks_server_side_and_uploads_a_modified_chunk_again(cluster, s3, monkeypatch):
    monkeypatch.setattr(items, "CHUNK_STEPS", 100)
    handler = RecordingHandler(s3.filesystem)
    filesystem, algorithm = pyarrow.fs.PyFileSystem(handler), build_algorithm(make_sac_config("Pendulum-v1"))

    def save_and_count_chunks(name):
        """Return the numbers of uploaded chunks and of chunks copied by the server."""
        handler.changes.clear()
        algorithm.save_to_path(f"bucket/{name}", filesystem=filesystem)
        return [
            sum(call == method_name and "/chunks/" in path for call, path in handler.changes)
            for method_name in ("open_output_stream", "copy_file")
        ]

    train_iterations(algorithm, 1)
    chunk_count = save_and_count_chunks("a")[0]
    assert save_and_count_chunks("b") == [0, chunk_count]
    assert save_and_count_chunks("b") == [0, 0]
    corrupted_chunk = Location.resolve("bucket/b/full_state/chunks", s3.filesystem).list_children()[0]
    content = corrupted_chunk.read_bytes()
    with corrupted_chunk.create() as stream:
        stream.write(content[::-1])
    with pytest.raises(CorruptCheckpointError, match=corrupted_chunk.name):
        from_checkpoint("bucket/b", filesystem)
    assert save_and_count_chunks("c") == [1, chunk_count - 1]
    for name in "ab":
        s3.filesystem.delete_dir(f"bucket/{name}")
    expected, algorithm = train_iterations(algorithm, 1), from_checkpoint("bucket/c", filesystem)
    assert save_and_count_chunks("d") == [0, chunk_count]
    assert train_iterations(algorithm, 1) == expected


@pytest.mark.parametrize("is_overwrite", [False, True])
@pytest.mark.parametrize("scenario_module", [scenarios, policy_scenarios], ids=["learner", "policy"])
def test_request_count_of_a_later_save_to_s3(cluster, s3, scenario_module, is_overwrite):
    algorithm, request_counts = build_algorithm(scenario_module.make_dqn_config()), []
    for number in range(12):
        train_iterations(algorithm, 1)
        s3.requests.clear()
        uri = s3.make_uri(f"{scenario_module.__name__}-{is_overwrite}/checkpoint_{0 if is_overwrite else number}")
        algorithm.save(uri)
        request_counts.append(len(s3.requests))
    expected = train_iterations(algorithm, 1)
    assert train_iterations(from_checkpoint(uri), 1) == expected
    assert max(request_counts[1:]) < (80 if is_overwrite else 60)


def test_restore_from_s3_downloads_each_file_once(cluster, s3):
    train_and_save(make_sac_config(), s3.make_uri("once/checkpoint_1"))
    s3.requests.clear()
    from_checkpoint(s3.make_uri("once"))
    downloads = Counter(path for method, path in s3.requests if method == "GET" and "?" not in path)
    assert len(downloads) > 20
    assert [path for path, count in downloads.items() if count > 1 and not path.endswith(".json")] == []


def test_chunk_that_is_replaced_on_s3_is_uploaded_again(cluster, s3, monkeypatch):
    monkeypatch.setattr(chunks, "_MIN_COPIED_OBJECT_BYTES", 0)
    algorithm = train_and_save(make_sac_config(), s3.make_uri("replaced/first"))
    for chunk in Location.resolve(s3.make_uri("replaced/first/full_state/chunks")).list_children():
        content = chunk.read_bytes()
        with chunk.create() as stream:
            stream.write(content[::-1])
    algorithm.save(s3.make_uri("replaced/second"))
    assert run_cli("verify", s3.make_uri("replaced/second")).startswith("valid")


def test_run_on_s3_refuses_a_second_writer_and_rotates_checkpoints(cluster, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_S", 0.3)
    (tmp_path / "sac.yaml").write_text(SMALL_SAC)
    directory = Location.resolve(s3.make_uri("run"))
    command = ["run", tmp_path / "sac.yaml", "--dir", s3.make_uri("run"), "--keep", 2, "--iterations"]
    with lease.lock_run_directory(directory):
        assert "Another process is training in bucket/run" in run_cli_expecting_error(*command, 2)
    run_cli(*command, 2)
    assert "Restored iteration 2" in run_cli(*command, 3)
    names = [child.name for child in directory.list_children()]
    assert [name for name in names if "tfevents" not in name] == [
        "checkpoint_000002",
        "checkpoint_000003",
        "progress.csv",
        "result.json",
    ]
    assert [row["training_iteration"] for row in read_rows(directory)] == [1, 2, 3]


def test_s3_save_interrupted_at_any_request_leaves_the_old_or_the_new_checkpoint(s3):
    handler, outcomes = RecordingHandler(s3.filesystem), []
    for max_changes in itertools.count():
        path = f"bucket/interrupted/{max_changes}"
        save(Location.resolve(path, s3.filesystem), OLD)
        handler.changes, handler.max_changes = [], max_changes
        with contextlib.suppress(SaveError):
            save(Location.resolve(path, pyarrow.fs.PyFileSystem(handler)), NEW)
            break
        outcomes.append(load(Location.resolve(path, s3.filesystem)))
    assert outcomes == [OLD] * outcomes.count(OLD) + [NEW] * outcomes.count(NEW)
    assert OLD in outcomes
    assert NEW in outcomes


def test_tune_saves_directly_to_s3_and_resumes_from_it(cluster, s3, tmp_path):
    run_config = make_run_config(tmp_path / "experiment", 2, keep=1)
    run_config.storage_path, run_config.storage_filesystem = "bucket/tune", s3.filesystem
    Tuner("SAC", param_space=make_sac_config().callbacks(Tracing), run_config=run_config).fit()
    (result,) = Tuner.restore(s3.make_uri("tune/experiment"), "SAC", stop={"training_iteration": 3}).fit()
    assert result.error is None
    assert (result.metrics["weights"], result.metrics["iterations_since_restore"]) == (
        compute_reference_hashes(make_sac_config(), 3)[-1],
        1,
    )
    trial = Location.resolve(result.path, s3.filesystem)
    assert [child.name for child in trial.list_children() if child.name.startswith("checkpoint_")] == [
        "checkpoint_000002"
    ]
    assert len((trial / "result.json").read_bytes().splitlines()) == 3


def resume_with_actors_on_a_second_node(directory):
    nodes = Cluster(
        initialize_head=True,
        head_node_args={"num_cpus": 0, "object_store_memory": 100 << 20, "include_dashboard": False},
    )
    try:
        nodes.add_node(num_cpus=2, object_store_memory=100 << 20)
        ray.init(address=nodes.address)
        os.chdir(directory)  # The other node's workers cannot find a relative path.
        algorithm = train_and_save(
            make_sac_config().env_runners(num_env_runners=1).learners(num_learners=1), "checkpoint", 2
        )
        expected, driver_node_id = train_iterations(algorithm, 1), ray.get_runtime_context().get_node_id()
        algorithm.stop()
        restored = from_checkpoint("checkpoint")
        is_on_second_node = {
            str(worker_id): node_id != driver_node_id
            for role in (LEARNER, RUNNER)
            for worker_id, node_id in call_on_workers(
                restored, role, lambda *_: ray.get_runtime_context().get_node_id()
            ).items()
        }
        return is_on_second_node, restored.restore_report.exact, train_iterations(restored, 1) == expected
    finally:
        ray.shutdown()
        nodes.shutdown()


def test_runners_and_learners_on_a_second_node_resume_exactly(tmp_path):
    is_on_second_node, is_report_exact, is_training_identical = run_in_new_process(
        resume_with_actors_on_a_second_node, tmp_path
    )
    assert is_on_second_node == {"learner.0": True, "env_runner.0": False, "env_runner.1": True}
    assert is_report_exact is True
    assert is_training_identical
