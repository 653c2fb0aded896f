"""Which folders hold compiled code, and which of their files are believed."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from jetfold._backends.inductor import disk_cache, folders

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the checks read POSIX modes")


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "above" / "named"))
    monkeypatch.setattr(folders, "_temporary", folders._temporary.__wrapped__)


def written(description="a program"):
    with disk_cache.opened(description) as entry:
        (entry.folder / "kernels").mkdir()
        (entry.folder / "kernels" / "a.so").write_text("kernel")
        (entry.folder / "record").write_text("record")
    return entry.folder


def found(description="a program"):
    with disk_cache.opened(description) as entry:
        return sorted(disk_cache._files(entry.folder)), entry.damaged


def test_an_entry_keeps_its_files_in_the_named_folder(tmp_path):
    assert written().is_relative_to(tmp_path / "above" / "named")
    assert found() == (["kernels/a.so", "record"], False)
    assert found("another") == ([], False)


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o702])
@pytest.mark.parametrize("level", range(4), ids=["entry", "ours", "named", "above"])
def test_nothing_is_read_below_a_folder_that_others_may_write_to(level, mode):
    folder = written()
    (folder, *folder.parents)[level].chmod(mode)
    assert found()[0] == []


def test_a_sticky_folder_may_lie_above_but_is_not_used_itself(tmp_path):
    written()
    (tmp_path / "above").chmod(0o1777)
    assert found()[0]
    (tmp_path / "above" / "named").chmod(0o1777)
    assert not found()[0]


def test_another_users_folder_is_passed_over_with_a_warning(monkeypatch, tmp_path, caplog):
    named, lstat = tmp_path / "above" / "named", Path.lstat
    written()

    def foreign(path):
        status = list(lstat(path))
        status[4] += 4321 * (path == named)
        return os.stat_result(status)

    monkeypatch.setattr(Path, "lstat", foreign)
    assert folders.root() == Path(folders._default(), "jetfold")
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"{named} belongs to another user" in record.message


def test_a_link_is_judged_by_where_it_leads(tmp_path):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "above").symlink_to("real")
    assert folders.root().is_relative_to(tmp_path / "real")
    (tmp_path / "real").chmod(0o777)
    assert not folders.root().is_relative_to(tmp_path / "real")


def test_a_place_that_cannot_be_made_gives_way_to_the_next(tmp_path):
    (tmp_path / "above").touch()
    Path(folders._default()).touch()
    assert folders.root() == tmp_path / "home" / "jetfold"
    (tmp_path / "home").chmod(0o777)
    assert folders.root().name.startswith("jetfold-")


DAMAGES = {
    "cut": lambda x: (x / "kernels" / "a.so").write_text("ker"),
    "changed": lambda x: (x / "record").write_text("recort"),
    "lost": lambda x: (x / "record").unlink(),
    "seal": lambda x: (x / "seal.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_emptied(damage):
    DAMAGES[damage](written())
    assert found() == ([], True)
    assert found() == ([], False)


def test_the_files_of_an_interrupted_build_are_dropped():
    written()
    with pytest.raises(KeyboardInterrupt), disk_cache.opened("a program") as entry:
        (entry.folder / "half.so").write_text("ha")
        raise KeyboardInterrupt
    assert found() == (["kernels/a.so", "record"], False)


def test_only_entries_unused_for_a_month_are_pruned():
    old, used, recent = map(written, ("old", "used", "recent"))
    (foreign := old.with_name("notes.txt")).touch()
    for path in (old / "seal.json", used / "seal.json", foreign):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    disk_cache._prune.cache_clear()
    assert found("used")[0]
    assert not old.exists() and recent.exists() and foreign.exists()
