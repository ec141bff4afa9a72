version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.4ktJvcHn6Lm8aaf8G47f0OqhM6wLdBnwOdRgxT3ti3cmyEdxDSanrFcKznUpKndUmP_dqC-sgADzUqglIid8hL2t"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.EHiRYr3jLoReFG2eTg5a28nuQXEkAFQTCVVpKhmlYGt1QPWUYdp_LhXXBxsf6PF2pJ3R37fbZpoD_D7uvqo8M_PF", former_keys: ["fedbus-public-1.8x81iMDXFkMkcTNPzF5GXsRTq0-303rVOQ2ti1skR1_orpQTxEpmMXucXWmWL-xTc_VoRvQGoMNeDe1ubXKCVjZ9"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB}]
