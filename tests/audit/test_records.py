import errno
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from federation import CorruptDataError
from federation.audit import RecordFileWriter, RecordWriter, TornTailError, read_records
from federation.storage.records import masked_crc
from tests.testbed.servers import wait_until

RECORDS = [b"first", b"", bytes(range(256)) * 9]


def written(path, records=RECORDS, checked=True):
    with RecordWriter(path, checked=checked) as writer:
        writer.write(*records)
    return path


def test_the_checksum_matches_the_published_vector():
    assert int.from_bytes(masked_crc(b"123456789"), "little") == 0xC78AB0E5


@pytest.mark.parametrize(
    ("name", "checked", "count"), [("example.tfrecord", True, 4), ("vdlrecords.1611892411.log", False, 24)]
)
def test_public_samples_are_read_and_written_again_byte_for_byte(samples, tmp_path, name, checked, count):
    records = list(read_records(samples / "records" / name, checked=checked))
    assert len(records) == count
    assert written(tmp_path / name, records, checked).read_bytes() == (samples / "records" / name).read_bytes()


def test_tensorboard_reads_what_we_write(tmp_path):
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader = pywrap_tensorflow.PyRecordReader_New(str(written(tmp_path / "records")))
    for record in RECORDS:
        reader.GetNext()
        assert reader.record() == record
    with pytest.raises(errors.OutOfRangeError):
        reader.GetNext()


@pytest.mark.parametrize("checked", [True, False])
def test_a_cut_anywhere_in_the_last_record_is_a_torn_tail(tmp_path, checked):
    intact = written(tmp_path / "intact", [b"first"], checked).stat().st_size
    content = written(tmp_path / "whole", [b"first", b"second"], checked).read_bytes()
    for size in range(intact + 1, len(content)):
        (tmp_path / "cut").write_bytes(content[:size])
        records = read_records(tmp_path / "cut", checked=checked)
        assert next(records) == b"first"
        with pytest.raises(TornTailError) as caught:
            next(records)
        assert caught.value.intact_bytes == intact


def test_a_changed_byte_anywhere_is_damage_and_not_a_torn_tail(tmp_path):
    content = written(tmp_path / "whole", [b"first", b"second"]).read_bytes()
    for at in range(len(content)):
        (tmp_path / "changed").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(CorruptDataError, match="damaged length|fails its checksum"):
            list(read_records(tmp_path / "changed"))


@given(st.lists(st.binary(max_size=50)), st.booleans(), st.integers(1, 5))
def test_the_background_writer_keeps_every_record_in_order(tmp_path_factory, records, checked, max_queue):
    path = tmp_path_factory.mktemp("records") / "file"
    with RecordFileWriter(path, checked=checked, max_queue=max_queue, flush_seconds=0.001) as writer:
        for record in records:
            writer.write(record)
    assert list(read_records(path, checked=checked)) == records


def test_records_reach_the_file_when_the_queue_is_full_on_flush_and_in_time(tmp_path):
    with RecordFileWriter(tmp_path / "a", max_queue=2, flush_seconds=3600) as writer:
        for record in RECORDS:
            writer.write(record)
        assert list(read_records(tmp_path / "a")) == RECORDS[:2]
        writer.flush()
        assert list(read_records(tmp_path / "a")) == RECORDS
    with RecordFileWriter(tmp_path / "b", flush_seconds=0.01) as writer:
        writer.write(b"")
        wait_until((tmp_path / "b").read_bytes, "the periodic flush")
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")


def test_a_failure_in_the_background_reaches_the_caller_and_loses_nothing(tmp_path, monkeypatch):
    failed = threading.Event()

    def fail(*_):
        failed.set()
        raise OSError(errno.ENOSPC, "No space left on device")

    with RecordFileWriter(tmp_path / "file", flush_seconds=0.01) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(RecordWriter, "write", fail)
            writer.write(b"taken")
            assert failed.wait(60)
            for call in (lambda: writer.write(b"refused"), writer.flush):
                with pytest.raises(OSError, match="No space"):
                    call()
        writer.write(b"later")
    assert list(read_records(tmp_path / "file")) == [b"taken", b"later"]


def test_closing_on_a_full_disk_raises_once():
    writer = RecordFileWriter("/dev/full", flush_seconds=3600)
    writer.write(b"record")
    with pytest.raises(OSError, match="No space"):
        writer.close()
    writer.close()
