version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.B7qf4fD2ww0dnnV8UtP1dT4KSvpGYvvp4xPwh3-h_3sG0JUzh_BzkARbsKq0PhV9L0HJc2UZR1gzvHOxqVFO4nlV"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.Fe4-kqfDTbNlQHnzo9MTQ8q7y0yHvhjZZ5cctGxNJCvuWKJcakjOFgX1cxcb60S__Mo2rNDs8N6SgtuwKHKp7Wmk", former_keys: ["fedbus-public-1.OCdl4pLnr6SrhlA4S0oAqqP03k1x9O7ymbiaugUJVUHVuA-ox-O1ItMCrnZ4pHNTumUHs-DagWsgAq9Q9XdwviB0"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
