_base_: federation.yaml
party: host:10000
private_key: host.key
