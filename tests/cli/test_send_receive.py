import filecmp
import os
import pty
import re
import resource
import signal
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from federation import Table
from federation.config import load_config
from federation.runtime.status import read_status
from tests.cli.helpers import assert_fails, fedbus, finish, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise
from tests.testbed.servers import wait_until


@pytest.fixture
def send(job):
    return ["send", party_file(job, GUEST, window="16MiB"), "--to", HOST, "--name", "data"]


@pytest.fixture
def receive(job):
    return ["receive", party_file(job, HOST), "--from", GUEST, "--name", "data", "--out"]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def peak_private_mib(process):
    readings = []

    def has_ended():
        with suppress(OSError):
            readings.extend(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
        return process.poll() is not None

    wait_until(has_ended, "the command to end", seconds=200)
    return max(map(int, readings)) / 1024


def on_a_terminal(start, *arguments):
    """What the command draws on its standard error."""
    ours, theirs = pty.openpty()
    process, drawn = start(*arguments, stderr=theirs), b""
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO.
        while chunk := terminal.read(4096):
            drawn += chunk
    assert process.wait() == 0, drawn
    return drawn.decode()


@on("local", "rabbitmq")
def test_a_table_waits_for_a_receiver_that_starts_later(send, receive, out, tmp_path):
    (tmp_path / "a.csv").write_text("zip,price\n01234,1.5\n99999,2\n")
    sent = fedbus(*send, tmp_path / "a.csv")
    assert (f"holds it until {HOST} connects" in sent.stdout, sent.stderr) == (True, "")
    assert "Wrote 2 rows" in fedbus(*receive, out / "a.parquet").stdout
    assert pq.read_table(out / "a.parquet").to_pydict() == {"zip": ["01234", "99999"], "price": [1.5, 2]}
    assert os.listdir(out) == ["a.parquet"]


@on("local")
def test_the_errors_for_a_csv_name_the_flags_that_mend_them(job, send, tmp_path):
    file, host = tmp_path / "a.csv", job.connect(HOST)
    file.write_bytes("Sales\ncafé\tprice\tcode\tsecret\ncrème\t1,500\t12\tx\n".encode("cp1252"))
    flags = ["--skip-rows", 1, "--delimiter", r"\t", "--encoding", "cp1252", "--columns", "café,price,code"]
    assert_fails(fedbus(*send, file), "set --encoding")
    assert "set --decimal '.' or --decimal ','" in fedbus(*send, file, *flags, "--tag", "unsure").stderr
    sent = fedbus(*send, file, *flags, "--decimal", ",", "--column-type", "code=string", "--tag", "may")
    assert f"{HOST} has it" in sent.stdout, sent.stderr
    assert list(host.get("data", "may", GUEST)[0]) == [{"café": "crème", "price": 1.5, "code": "12"}]


@on("local")
def test_a_large_file_streams_in_flat_memory(send, receive, start, out, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        for seed in range(25):
            file.write(noise(10 * MIB, seed))
        file.write(b"odd")
    processes = start(*send, tmp_path / "large", "--raw"), start(*receive, out / "copy", "--raw")
    peaks = [in_background(peak_private_mib, process) for process in processes]
    assert max(peak.result() for peak in peaks) < 150
    assert [finish(process).stderr for process in processes] == ["", ""]
    assert filecmp.cmp(tmp_path / "large", out / "copy", shallow=False)


@on("local")
@pytest.mark.parametrize("content", ["", "from a pipe\0"])
def test_any_file_arrives_as_it_is_and_only_once(send, receive, out, content):
    assert fedbus(*send, "/dev/stdin", "--raw", input=content).returncode == 0
    assert fedbus(*receive, out / "copy").returncode == 0
    assert (out / "copy").read_text() == content
    assert_fails(fedbus(*receive, out / "again"), "already fetched")


@on("local")
def test_a_folder_streams_in_flat_memory(send, receive, start, out, tmp_path):
    (tmp_path / "checkpoint/shards").mkdir(parents=True)
    names = [f"shards/{seed}" for seed in range(25)]
    for seed, name in enumerate(names):
        (tmp_path / "checkpoint" / name).write_bytes(noise(10 * MIB, seed))
    processes = start(*send, tmp_path / "checkpoint", "--raw"), start(*receive, out / "copy", "--raw")
    peaks = [in_background(peak_private_mib, process) for process in processes]
    assert max(peak.result() for peak in peaks) < 150
    assert "Wrote 25 files" in finish(processes[1]).stdout
    assert filecmp.cmpfiles(tmp_path / "checkpoint", out / "copy", names, shallow=False)[0] == names


@on("local")
def test_a_terminal_gets_a_progress_bar(send, receive, start, out, tmp_path):
    (tmp_path / "file").write_bytes(noise(3 * MIB))
    assert re.search(r"Sending .*100% .*3.0 MiB", on_a_terminal(start, *send, tmp_path / "file", "--raw"))
    assert re.search(r"Receiving .*100% .*3.0 MiB", on_a_terminal(start, *receive, out / "copy"))


@on("local")
def test_an_unusable_out_is_refused_before_anything_is_awaited(receive, out):
    os.mkfifo(out / "pipe")
    assert_fails(fedbus(*receive, out / "missing/copy"), "cannot write .*No such file")
    assert_fails(fedbus(*receive, out / "pipe"), "not a regular file")
    assert_fails(fedbus(*receive, out), "not empty")


@on("local")
def test_a_write_that_fails_leaves_the_old_file_and_can_be_repeated(job, receive, start, out):
    party_file(job, HOST, staging={"keep_tags": 0})
    guest, content = job.connect(GUEST), noise(2 * MIB).tobytes()
    guest.remote({"fedbus.file": Table.from_pairs([(0, content)])}, "data", 0, HOST)
    with job.connect(HOST):
        guest.flush()
    (out / "copy").write_text("old")
    cramped = start(*receive, out / "copy")
    resource.prlimit(cramped.pid, resource.RLIMIT_FSIZE, (1024 * KIB, 1024 * KIB))
    assert_fails(finish(cramped), "cannot write .*File too large.* can be repeated")
    assert {file.name: file.read_text() for file in out.iterdir()} == {"copy": "old"}
    assert fedbus(*receive, out / "copy").returncode == 0
    assert (out / "copy").read_bytes() == content


@on("local")
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"path": "../elsewhere", "content": b"x"}, "sent a dict, not a table or a file"),
        ({"fedbus.file": Table.from_pairs([(0, b"x"), ("../elsewhere", b"y")])}, "piece at byte 1 is missing"),
        (Table.from_pairs([(0, b"x")]), "sent a table, so leave out --raw"),
    ],
)
def test_what_is_not_a_file_writes_nothing(job, receive, out, value, complaint):
    job.connect(GUEST).remote(value, "data", 0, HOST)
    assert_fails(fedbus(*receive, out / "copy", "--raw"), complaint)
    assert os.listdir(out) == []


@on("local")
def test_ctrl_c_ends_a_wait_without_failing_the_peer(job, receive, start, out):
    waiting = start(*receive, out / "copy")
    wait_until(lambda: read_status(load_config(job.config(HOST))).waits, "the wait to begin")
    waiting.send_signal(signal.SIGINT)
    assert_fails(finish(waiting), "interrupted", status=130)
    guest = job.connect(GUEST)
    guest.remote(Table.from_arrow({"n": [1, 2, 3]}, partitions=2), "data", 0, HOST)
    flushed = in_background(guest.flush)
    assert fedbus(*receive, out / "copy").returncode == 0
    flushed.result(60)
    assert [pq.read_table(part)["n"].to_pylist() for part in sorted(out.glob("copy/*"))] == [[1, 2], [3]]


@on("local")
def test_bad_arguments_to_send(send, tmp_path):
    assert_fails(fedbus(*send, tmp_path / "gone\x1b[2J", "--raw"), r"gone\\x1b\[2J: No such file")
    assert_fails(fedbus(*send, __file__), "set --format to one of")
    assert_fails(fedbus(*send, __file__, "--raw", "--columns", "a"), "takes none of the options")


@on("local")
def test_a_scale_with_unused_categories_goes_only_as_it_is(job, send, receive):
    grades = pa.DictionaryArray.from_arrays([0], ["low", "high"], ordered=True)
    pq.write_table(pa.table({"grade": grades}), file := job.folder / "grades.parquet")
    assert_fails(fedbus(*send, file), "'grade' has an order of its own.*give --as-is;")
    fedbus(*send, file, "--as-is", check=True)
    fedbus(*receive, out := job.folder / "out.parquet", check=True)
    assert pq.read_table(out)["grade"].chunk(0).dictionary.to_pylist() == ["low", "high"]
