import sys

from support.checkpoint_files import OLD, save

from rllib_restore_fix.checkpointing.code_locations import find_code_locations
from rllib_restore_fix.cli.user_code import add_stored_import_paths
from rllib_restore_fix.formats.discovery import find_checkpoint


def test_installed_libraries_are_not_recorded(tmp_path):
    sys.path.append(str(tmp_path))
    paths = find_code_locations()["import_paths"]
    assert str(tmp_path) in paths
    assert [path for path in paths if path.endswith(("site-packages", "lib-dynload", ".zip"))] == []


def test_import_paths_follow_a_project_that_has_moved(tmp_path):
    project = tmp_path / "new/maze"
    (project / "source").mkdir(parents=True)
    stored_paths = [str(tmp_path / "old/maze/source"), str(tmp_path / "old/deleted")]
    save(project / "runs/checkpoint_000001", OLD, code={"import_paths": stored_paths})
    add_stored_import_paths(find_checkpoint(project / "runs"))
    assert [path for path in sys.path if path.startswith(str(tmp_path))] == [str(project / "source")]
