"""No override, command or reload gets around the rules on what may leave. tests/protocol has the rules."""

import json

import pytest

import federation
from federation import ConfigError, PolicyError
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2

local = on("local")
IDS_ONLY = [{"to": ["host"], "names": ["ids"], "columns": ["id"]}]


@local
@pytest.mark.parametrize(
    "override",
    [
        {"egress": [{"to": "*", "names": "*"}]},
        {"egress": None},
        {"aggregation": {"min_parties": 1}},
        {"audit": False},
        {"state_dir": "elsewhere"},
        {"parties": [GUEST, HOST, HOST2], "private_key": None},
    ],
    ids=lambda override: json.dumps(override)[:30],
)
def test_no_override_loosens_it(job, override):
    file = party_file(job, GUEST, egress=IDS_ONLY)
    for attempt in [
        lambda: federation.connect(file, **override),
        lambda: federation.connect({"_base_": file, **override}),
    ]:
        with pytest.raises(ConfigError, match="cannot be overridden, since .* has egress"):
            attempt()
    federation.connect(file, session="another", egress=IDS_ONLY).destroy()
    with pytest.raises(ConfigError, match="cannot be overridden"):
        federation.connect(party_file(job, GUEST, egress=IDS_ONLY, state_dir=None), **override)


@local
def test_the_command_line_and_a_reload_obey_it(job):
    (table := job.folder / "records.csv").write_text("id,diagnosis\n1,flu\n")
    file = party_file(job, GUEST, egress=IDS_ONLY)
    send = "send", file, table, "--to", HOST, "--name", "ids"
    assert_fails(fedbus(*send), "egress forbids .*'diagnosis'")
    assert_fails(fedbus(*send, "--raw"), "holds a file")
    assert fedbus(*send, "--columns", "id").returncode == 0
    with federation.connect(file) as guest:
        job.connect(HOST)
        party_file(job, GUEST, egress=[{"to": "host", "names": "other"}])
        guest.reload()
        guest.remote(1, "other", 0, HOST)
        with pytest.raises(PolicyError):
            guest.remote(1, "ids", 1, HOST)
