version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.h6sX2WfUET_7axcN7SYwWKCuWTsRQ0k23LpZs3TkYDWiD9iNQrdsQOmK55o-_Rl-vXnb1_QY0YzCdhBtWRBhG4Cm"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.PTZHVaMUfztXDXSRCS_HJZawp3xXJMJaJI5CB-o8clybaSTOQYnfYi0cG8zVauTZ6Ab53XLfHP6ZU4OUcnMTQGTE", former_keys: ["fedbus-public-1.Bg2_P8HHF2fQhfhz9fg7YSSq8c0eCmJpHh91QhMjbH2TYd30VLiPIjCnqv7QqseTFLuenyLemlT7O10DyVeCmeCR"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB}]
