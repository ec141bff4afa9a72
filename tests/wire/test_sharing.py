import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from federation import CorruptDataError, Party
from federation.wire.envelope import Message
from federation.wire.frames import Shared, Slice
from federation.wire.sharing import Announcements, seal_shared

KEY, SLICE, NOTHING = bytes(range(32)), Slice(bytes(16), 1, 7, 7), memoryview(b"")


def announcing(shared, sender="arbiter"):
    return Message(Party(sender, 0), bytes(16), 0, 100, [(shared, NOTHING), (SLICE, NOTHING)])


def test_a_receiver_that_knows_the_key_cannot_pass_another_payload_off():
    (shared, sealed), waiting = seal_shared(b"genuine", KEY), Announcements()
    assert b"genuine" not in sealed
    assert waiting.hold(announcing(shared))
    with pytest.raises(CorruptDataError, match="nobody has announced"):
        waiting.complete(b"FS" + AESGCM(KEY).encrypt(bytes(12), b"altered", None))
    assert [message.frames for message in waiting.complete(sealed)] == [[(SLICE, b"genuine")]]
    with pytest.raises(CorruptDataError):
        waiting.complete(sealed)


def test_nor_can_it_take_the_payload_away_by_announcing_it_too():
    (shared, sealed), waiting = seal_shared(b"genuine", KEY), Announcements()
    waiting.hold(announcing(Shared(bytes(32), shared.digest), "client"))
    waiting.hold(announcing(shared))
    assert [message.sender.role for message in waiting.complete(sealed)] == ["arbiter"]
