import pytest

from rllib_restore_fix import CorruptCheckpointError
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.journal import ExperimentEntry, Journal
from rllib_restore_fix.tune.record_log import SEGMENT_BYTES, RecordLog, read_records
from rllib_restore_fix.tune.saved_experiment import read_experiment

pytestmark = pytest.mark.usefixtures("skip_fsync")
RECORDS = [bytes([index]) * (SEGMENT_BYTES // 3) for index in range(8)]


@pytest.fixture
def journal(tmp_path):
    return Journal(Location.resolve(tmp_path))


def write_log(journal):
    """Return the log, and its position after each record."""
    log, positions = RecordLog(journal), []
    for record in RECORDS:
        log.append_records([record])
        positions.append(log.flush_records())
    return log, positions


def test_every_position_reads_exactly_the_records_before_it(journal):
    _, positions = write_log(journal)
    assert [read_records(journal, position) for position in positions] == [RECORDS[: i + 1] for i in range(8)]


def test_earlier_log_is_readable_until_its_segments_are_deleted(journal):
    _, earlier_positions = write_log(journal)
    log, positions = write_log(journal)
    assert read_records(journal, earlier_positions[-1]) == RECORDS
    journal.delete_other_segments(log.log_id)
    assert read_records(journal, positions[-1]) == RECORDS
    with pytest.raises(CorruptCheckpointError, match=r"segment_\w+\.pkl is missing"):
        read_records(journal, earlier_positions[-1])


def test_flipped_bit_in_a_segment_makes_the_restore_rebuild_the_scheduler(journal, tmp_path, caplog):
    _, positions = write_log(journal)
    journal.write_experiment(ExperimentEntry(scheduler_state=b"state", scheduler_log=positions[-1]))
    assert read_experiment(Location.resolve(tmp_path)).scheduler_records == RECORDS
    segment = min(tmp_path.glob("*/segment_*"))
    content = bytearray(segment.read_bytes())
    content[1000] ^= 1
    segment.write_bytes(content)
    assert read_experiment(Location.resolve(tmp_path)).experiment_entry.scheduler_state is None
    assert f"{segment.name} does not match its checksum" in caplog.text
