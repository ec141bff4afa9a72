_base_: federation.yaml
party: guest:9999
private_key: guest.key
