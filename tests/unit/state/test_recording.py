"""The unwritten rows and the file counter of offline recording."""

from types import SimpleNamespace

import pytest
from ray.rllib.offline import DatasetWriter, JsonWriter

from rllib_restore_fix.state.common.recording import RECORDING
from rllib_restore_fix.state.core.part import RestoreContext, SaveContext

pytestmark = pytest.mark.any_ray


def make_runner(output_path, rows=(), counter=0):
    return SimpleNamespace(
        _samples=list(rows),
        _sample_counter=counter,
        output_path=output_path,
        subdir_path="cartpole",
        worker_path="run-000001",
        filesystem_object=None,
    )


def transfer_recording(source, target, **options):
    saved, context = RECORDING.capture(source, SaveContext()), RestoreContext(**options)
    RECORDING.check(target, saved, context)
    losses = dict(context.lost)
    RECORDING.apply(target, saved, context)
    return losses


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_the_counter_skips_files_that_were_written_after_the_save(tmp_path, scheme):
    for name in ("run-000001-00002", "run-000001-007.0", "run-000002-00009"):
        (tmp_path / "cartpole" / name).mkdir(parents=True)
    restored = make_runner(f"{scheme}{tmp_path}")
    assert transfer_recording(make_runner(tmp_path, [b"row"], counter=3), restored) == {}
    assert (restored._samples, restored._sample_counter) == ([b"row"], 7)


def test_the_counter_skips_existing_files_if_the_checkpoint_lacks_it(tmp_path):
    (tmp_path / "cartpole" / "run-000001-00002").mkdir(parents=True)
    runner = make_runner(tmp_path)
    RECORDING.fallback(runner, RestoreContext())
    assert runner._sample_counter == 2


@pytest.mark.parametrize("options", [{"is_same_worker": False}, {"changed_settings": {"output_write_episodes"}}])
def test_rows_that_cannot_be_restored_are_reported_by_the_check(tmp_path, options):
    restored = make_runner(tmp_path)
    assert transfer_recording(make_runner(tmp_path, [b"row"], counter=3), restored, **options).keys() == {"recording"}
    assert (restored._samples, restored._sample_counter) == ([], 3)


def test_a_dataset_writer_keeps_its_unwritten_batches(tmp_path):
    io_context = SimpleNamespace(output_config={"format": "json", "path": str(tmp_path)})
    saved, restored = (SimpleNamespace(output_writer=DatasetWriter(io_context)) for _ in range(2))
    saved.output_writer.samples.append({"type": "SampleBatch"})
    transfer_recording(saved, restored)
    assert restored.output_writer.samples == [{"type": "SampleBatch"}]


def test_a_json_writer_does_not_reuse_a_file_index(tmp_path):
    saved, restored = (SimpleNamespace(output_writer=JsonWriter(str(tmp_path))) for _ in range(2))
    saved.output_writer.file_index = 2
    transfer_recording(saved, restored)
    assert restored.output_writer.file_index == 2
