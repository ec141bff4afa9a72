version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.XVEzF7w6tgcsy7VEt4owXjKnUUdMB8kMzGSCCJlKK3kWmNsgP-f7zGRoK4KyldtMuBBwq4Dj_Wfzibwvc29cLdFS"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.Q8JzFneeyiGcmG-25z8D9q8kDQisJVnYQADxmpQN5GRfkTsUxsjmcTraElzCrCguk_q5Z9j_bSRBuImHlcYu6GtO", former_keys: ["fedbus-public-1.W6rwL9Y47vZAb8r6g-JZX2EXz8N92aH8riLqCbX-oS73FkqMjJEk2wieADc-F0KmSqIXgg44Tvqqh72XHw0-loIb"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
