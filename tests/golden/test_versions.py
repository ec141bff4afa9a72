import json

from tests.golden.versions import SAMPLES, VERSIONS


def test_this_release_has_samples_of_the_versions_that_it_writes():
    assert json.loads((SAMPLES / "versions.json").read_text()) == VERSIONS
