import pytest

from federation import CorruptDataError
from federation.protocol.rows import Contact, Omitted, StoredSlice
from federation.staging.journal import Journal, Thresholds, write_journal
from federation.storage.disk import DISK
from federation.wire.frames import Slice

SMALL = Thresholds(stale_bytes=2048, recent_names=10, buckets=4)


@pytest.fixture
def reopen(tmp_path):
    write_journal(DISK, str(tmp_path), [])
    return lambda: Journal(DISK, str(tmp_path), SMALL, fsync=False)


def put(journal, *rows, body=None):
    journal.append({row.key: row for row in rows}, {rows[0].key: body} if body else {})
    if journal.is_untidy():
        journal.archive()
    if journal.is_stale():
        snapshot = journal.snapshot()
        journal.adopt(journal.draft(snapshot), snapshot)


def test_what_is_committed_during_a_compaction_is_kept(reopen):
    journal, slices = reopen(), [StoredSlice(Slice(bytes(16), n, 4, 4), 4, 0, is_inline=True) for n in (1, 2, 3)]
    for each in slices[:2]:
        journal.append({each.key: each}, {each.key: b"old%d" % each.frame.position})
    draft = journal.draft(snapshot := journal.snapshot())
    journal.append({slices[0].key: None, slices[2].key: slices[2]}, {slices[2].key: b"new3"})
    journal.adopt(draft, snapshot)
    assert [(row, reopen().read_body(row.key)) for row in reopen().rows()] == [
        (slices[1], b"old2"),
        (slices[2], b"new3"),
    ]


def test_a_commit_that_was_cut_anywhere_counts_wholly_or_not_at_all(reopen, tmp_path):
    journal, file = reopen(), tmp_path / "journal"
    put(journal, Contact("first"))
    start = file.stat().st_size
    put(journal, Contact("second"), Contact("third"))
    whole = file.read_bytes()
    for size in range(start, len(whole)):
        for torn in whole[:size], whole[:size].ljust(len(whole), b"\0"):
            file.write_bytes(torn)
            put(journal := reopen(), Contact("later"))
            assert journal.rows() == reopen().rows() == [Contact("first"), Contact("later")]


def test_any_flipped_bit_is_noticed(reopen, tmp_path):
    put(reopen(), Contact("first"))
    whole = (file := tmp_path / "journal").read_bytes()
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(CorruptDataError):
            reopen()


def test_it_stays_small_on_disk_and_in_memory_and_forgets_nothing(reopen, tmp_path):
    journal, kept = reopen(), StoredSlice(Slice(bytes(16), 1, 4, 4), 4, 0, is_inline=True)
    put(journal, kept, body=b"kept")
    for run in 1, 2:
        for tag in range(200):
            put(journal, Omitted(("peer", "name", str(tag)), run))
            assert len(journal._contents.recent) < SMALL.recent_names
    assert (tmp_path / "journal").stat().st_size < 2 * SMALL.stale_bytes
    for each in journal, reopen():
        assert [each.find(("omitted", "peer", "name", str(tag))).process for tag in range(200)] == [2] * 200
        assert each.find(("omitted", "peer", "name", "200")) is None
        assert (each.rows(), each.read_body(kept.key)) == ([kept], b"kept")
    (tmp_path / "archive").write_bytes(b"")
    with pytest.raises(CorruptDataError, match="archive is cut short"):
        reopen()
