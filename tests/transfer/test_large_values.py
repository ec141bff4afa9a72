import zlib

import numpy as np

from tests.deployments import SHARED, on
from tests.jobs import GUEST, HOST, MIB, noise
from tests.testbed.memory import PeakGrowth


def send_then_get(fed):
    value = noise(300 * MIB, int(fed.party.party_id))
    with PeakGrowth() as growth:
        fed.remote(value, "value", 0, fed.parties())
        [received] = fed.get("value", 0, fed.parties())
        checksums = zlib.crc32(value), zlib.crc32(received)
        fed.destroy()
    return *checksums, growth.mib


@on(*SHARED)
def test_two_parties_each_send_more_than_a_window_before_either_gets(job):
    players = [job.spawn(send_then_get, party) for party in (GUEST, HOST)]
    (guest_sent, guest_got, guest_mib), (host_sent, host_got, host_mib) = [player.result() for player in players]
    assert guest_sent == host_got != host_sent == guest_got
    assert max(guest_mib, host_mib) < 128


def send_over_2_gib(fed):
    # The block's length is no multiple of a slice's, so no two slices are alike.
    array = np.resize(noise(3 * MIB + 8).view(np.uint8), (2 << 30) + 4096)
    with PeakGrowth() as growth:
        fed.remote(array, "array", 0, HOST)
        fed.destroy()
    return growth.mib, zlib.crc32(array)


@on("local")
def test_one_array_over_2_gib(job):
    """A backend sees only slices, however large the value is."""
    host, guest = job.connect(HOST), job.spawn(send_over_2_gib, GUEST)
    [array] = host.get("array", 0, GUEST)
    growth, checksum = guest.result()
    assert growth < 128
    host.destroy()
    assert array.shape == ((2 << 30) + 4096,)
    assert zlib.crc32(array) == checksum
