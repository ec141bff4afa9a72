import codecs

import pytest

from federation import ConfigError, Party
from mq_backends.settings import login_of
from tests.config.fate_files import JOB, convert, write_files


@pytest.mark.parametrize("under", ["fate_on_spark", "federation"])
def test_rabbitmq_in_either_version(tmp_path, under):
    config, left_out = convert(write_files(tmp_path, under=under, max_message_size=65536))
    assert config.party == Party("guest", 9999)
    assert list(map(str, config.everyone)) == ["guest:9999", "host:10000", "arbiter:10000"]
    assert config.max_message_size == 65536
    assert config.broker.url[0] == "amqp://shop:s3cret@mq.shop.example:5670"
    assert (config.broker.mode, *config.broker.admin_url) == ("replication", "http://mq.shop.example:15670")
    assert config.broker.routes == {"10000": ("amqp://mq.bank.example:5680",)}, "our login stays at home"
    assert left_out == []


def test_a_route_may_give_its_login(tmp_path):
    routes = {"10000": {"host": "::1", "user": "in/bound", "password": "a@b"}}
    config, _ = convert(write_files(tmp_path, routes=routes))
    assert config.broker.routes == {"10000": ("amqp://in%2Fbound:a%40b@[::1]:5672",)}


def test_pulsar_routes(tmp_path):
    routes = {
        1: {"host": "one.example", "port": 7000, "sslPort": 7001, "proxy": ""},
        2: {"host": "two.example", "port": 7000, "sslPort": 7001, "proxy": "gate.example:443"},
        3: {"host": "three.example", "sslPort": 7001},
        "default": {"domain": "all.example", "brokerPort": 7100, "proxy": ""},
    }
    job = JOB | {"role": {"guest": [9999], "host": [1, 2, 3, 4]}}
    config, left_out = convert(write_files(tmp_path, "pulsar", routes=routes, job=job, topic_ttl=5))
    assert (*config.broker.url, *config.broker.admin_url) == (
        "pulsar://mq.shop.example:6600",
        "http://mq.shop.example:8000",
    )
    assert (config.broker.tenant, config.broker.cluster) == ("retail", "shop")
    assert config.broker.routes == {
        "1": ("pulsar://one.example:7000",),
        "2": ("pulsar+ssl://two.example:7001",),
        "3": ("pulsar+ssl://three.example:7001",),
        "4": ("pulsar://4.all.example:7100",),
    }
    assert left_out == ["1.sslPort", "2.port", "2.proxy", "fate_on_spark.pulsar.topic_ttl"]


def test_pulsar_keeps_fates_default_tenant(tmp_path):
    config, _ = convert(write_files(tmp_path, "pulsar", tenant=None))
    assert config.broker.tenant == "fl-tenant"


def test_pulsar_client_mode_uses_the_namespace_that_every_broker_has(tmp_path):
    config, left_out = convert(write_files(tmp_path, "pulsar", mode="client"))
    assert (config.broker.tenant, config.broker.namespace) == ("public", "default")
    assert left_out == ["fate_on_spark.pulsar.tenant"]


@pytest.mark.parametrize("change", [{"mode": "client"}, {"job": JOB | {"role": {"guest": 9999, "host": 9999}}}])
def test_no_route_table_is_needed_with_one_broker(tmp_path, change):
    config, left_out = convert(write_files(tmp_path, routes=None, **change))
    assert (config.broker.routes, left_out) == ({}, [])


@pytest.mark.parametrize("written", ["rabbitmq_route_table.yaml", "conf/rabbitmq_route_table.yaml"])
def test_a_route_table_is_found_beside_the_file_or_from_fates_home(tmp_path, written):
    config, _ = convert(write_files(tmp_path / "conf", route_table=written))
    assert list(config.broker.routes) == ["10000"]


@pytest.mark.parametrize("prefix", ["job_parameters", "job_parameters.common"])
def test_the_job_overrides_the_service(tmp_path, prefix):
    runs = {"rabbitmq_run": {"max_message_size": 8192, "queue": {"durable": True}}, "pulsar_run": {"mode": "client"}}
    job = JOB | {"job_parameters": {"common": runs} if prefix.endswith("common") else runs}
    config, left_out = convert(write_files(tmp_path, job=job, max_message_size=65536))
    assert (config.max_message_size, config.broker.mode) == (8192, "replication")
    assert left_out == [f"{prefix}.rabbitmq_run.queue.durable"]


def test_overrides_by_role_are_listed(tmp_path):
    by_role = {"role": {"guest": {"0": {"task_cores": 4, "rabbitmq_run": {"mode": "client"}}}}}
    _, left_out = convert(write_files(tmp_path, job=JOB | {"job_parameters": by_role}))
    assert left_out == ["job_parameters.role.guest.0.rabbitmq_run.mode"]


def test_ids_and_passwords_stay_as_written(tmp_path):
    service, job = write_files(tmp_path, job=JOB | {"role": {"guest": [9999], "host": ["0010"]}})
    service.write_text(service.read_text().replace("s3cret", "0123"))
    (tmp_path / "rabbitmq_route_table.yaml").write_text("8: {host: eight}\n10: {host: ten}\n0010: {host: right}\n")
    config, _ = convert((service, job))
    assert config.broker.routes == {"0010": ("amqp://right:5672",)}
    assert login_of(*config.broker.url) == ("shop", "0123")


def test_files_saved_on_windows(tmp_path):
    files = write_files(tmp_path)
    expected = convert(files)
    for file in tmp_path.glob("*.*"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert convert(files) == expected


def test_the_default_session_depends_on_the_parties_alone(tmp_path):
    def session(**job):
        return convert(write_files(tmp_path, job=JOB | job))[0].session

    reordered = {"arbiter": [10000], "host": ["10000"], "guest": ["9999"]}
    assert session() == session(role=reordered, local={"role": "host", "party_id": 10000})
    assert session() != session(role={"guest": [9999], "host": [10000]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"host": None}, "service_conf.yaml: fate_on_spark.rabbitmq.host: is required"),
        ({"host": "amqp://shop:s3cret@mq"}, "service_conf.yaml: .*host: expected a host name"),
        ({"password": ""}, "service_conf.yaml: .*password: is required"),
        ({"port": 70000}, "service_conf.yaml: .*port: expected a port"),
        ({"mode": "mirror"}, "service_conf.yaml: .*mode: expected one of replication, client"),
        ({"max_message_size": 10}, "service_conf.yaml: .*max_message_size: expected at least 4096"),
        ({"under": "elsewhere"}, "service_conf.yaml: there is no rabbitmq section"),
        ({"routes": None}, "service_conf.yaml: .*there is no file .*rabbitmq_route_table.yaml"),
        ({"routes": {1: {"host": "a"}}}, "route_table.yaml: there is no route for id 10000; it lists 1"),
        ({"routes": {10000: "a:1"}}, "route_table.yaml: 10000: expected keys and values"),
        ({"job": []}, "job.json: expected a JSON object"),
        ({"job": {"role": JOB["role"]}}, "job.json: local: is missing"),
        ({"job": {"local": JOB["local"]}}, "job.json: role: is required"),
        ({"job": JOB | {"role": {"host": [1]}}}, "job.json: role: guest:9999 is not among the parties: host:1"),
        ({"job": JOB | {"role": {"guest": [9999, "9999"]}}}, "job.json: role.guest: guest:9999 is listed twice"),
        ({"job": JOB | {"role": {"guest": [9999.0]}}}, "job.json: role.guest.0: expected an id as a whole number"),
        ({"job": JOB | {"role": {"guest": [None]}}}, "job.json: role.guest.0: expected a single value"),
    ],
)
def test_bad_settings_name_the_file_and_the_cause(tmp_path, change, message):
    with pytest.raises(ConfigError, match=message) as raised:
        convert(write_files(tmp_path, **change))
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.json", b'{\n"role": }', "line 2 is not valid JSON"),
        ("job.json", b'{"role": "\xe9"}', "is not text"),
        pytest.param("job.json", b"[" * 100_000, "is nested too deeply", id="brackets"),
        ("service_conf.yaml", b"password: s3cret: x", "line 1 is not valid YAML"),
        ("service_conf.yaml", b"default_engines: {federation: osx}", ".*expected one of rabbitmq, pulsar, not 'osx'"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, name, content, message):
    files = write_files(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{name}: {message}") as raised:
        convert(files)
    assert "s3cret" not in str(raised.value)
