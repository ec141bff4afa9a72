"""What a relay needs of the backend behind it."""

import os

import pytest

from mq_backends import Settings, TopicBusyError, find_backend
from mq_backends.local import LocalBackend, mailbox
from tests.backends.test_conformance import new_topic, read, send
from tests.deployments import on
from tests.testbed.servers import wait_until

on_lenders = on("local", "rabbitmq", "pulsar")


@pytest.fixture
def open_backend(deployment):
    opened, settings = [], Settings(url=deployment.url, **deployment.settings)
    yield lambda: opened.append(find_backend(deployment.url.partition(":")[0])(settings)) or opened[-1]
    for backend in opened:
        backend.close()


@pytest.fixture
def topic():
    return new_topic()


def take(loan, count):
    messages = []
    for _ in range(count):
        with wait_until(lambda: loan.next(1), "a message", pause=0) as file:
            messages.append(file.read())
    return messages


@on_lenders
def test_only_what_was_settled_is_gone(open_backend, topic):
    send(sender := open_backend(), topic, b"1", b"2", b"3", b"4")
    loan = (borrower := open_backend()).borrow(topic, 8)
    assert take(loan, 4) == [b"1", b"2", b"3", b"4"]
    with pytest.raises(TopicBusyError):
        sender.borrow(topic, 8)
    loan.settle(1)
    loan.settle(1)
    borrower.release(topic)
    wait_until(lambda: sender.count_waiting(topic) == 2, "the broker's count")
    next_message = read(sender, topic)
    assert [next_message(), next_message()] == [b"3", b"4"]


@on_lenders
def test_a_topic_that_does_not_exist_has_nothing_waiting_and_is_not_made(open_backend, deployment, topic):
    assert open_backend().count_waiting(topic) == 0
    assert deployment.topics(topic.name) == []


@pytest.fixture
def listed(monkeypatch):
    """The length of each listing of a folder. None is due for the time alone, after the first."""
    lengths, listdir = [], os.listdir
    monkeypatch.setattr(mailbox, "_LISTING_SECONDS", 3600)
    monkeypatch.setattr(os, "listdir", lambda folder: lengths.append(len(names := listdir(folder))) or names)
    return lengths


@on("local")
def test_the_bus_lists_a_backlog_once_and_not_for_later_messages(open_backend, topic, listed):
    messages = [b"%d" % number for number in range(3000)]
    send(sender := open_backend(), topic, *messages)
    loan = open_backend().borrow(topic, 8)
    assert take(loan, len(messages)) == messages
    for message in messages[:100]:
        send(sender, topic, message)
        assert take(loan, 1) == [message]
    assert len(listed) == 2


@on("local")
def test_the_bus_keeps_the_order_when_its_bell_overflows(open_backend, topic, listed):
    loan, sender = open_backend().borrow(topic, 8), open_backend()
    assert loan.next(0) is None
    messages = [b"%d" % number for number in range(3000)]
    send(sender, topic, *messages)
    assert take(loan, 1) == messages[:1]
    send(sender, topic, b"last")
    assert take(loan, len(messages)) == [*messages[1:], b"last"]


@on("local")
def test_the_bus_finds_a_message_whose_publisher_died_before_it_rang(open_backend, topic, monkeypatch):
    loan = open_backend().borrow(topic, 8)
    assert loan.next(0) is None
    monkeypatch.setattr("mq_backends.local.backend.ring", lambda *_: None)
    send(open_backend(), topic, b"unrung")
    assert take(loan, 1) == [b"unrung"]


def test_for_a_relay_the_bus_syncs_kept_messages_before_it_confirms_them(tmp_path, topic, monkeypatch):
    synced, backend = set(), LocalBackend(Settings(url=tmp_path.as_uri(), sync=True))
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    send(backend, topic, b"kept")
    assert synced == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*")) if path.name != "lock"}
    send(backend, topic, b"passing", keep=False)
    assert len(synced) == 3
