# One party's own settings. Paths are relative to this file. Check it with `fedbus doctor`.
_base_: federation.yaml
party: site:2

# Never share this file: `fedbus keygen --show` prints the half that others need.
private_key: ./site-2.key

# Received values wait here, beside the audit log.
state_dir: state

# With no broker, parties on one machine meet on the embedded bus.
# broker:
#   url: amqp://fed:${MQ_PASSWORD}@localhost:5672

# How long to wait for a peer that never came, a peer that went silent, and our own broker.
# timeouts: {join: 10m, peer: 2m, broker: 5m}

# The most disk that received values may take.
# staging: {limit: 20GiB}

# Classes of your own that peers may send.
# serialization: {allow: [mypackage.Update]}
