version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.Dt251DJt4t2tSpEoauE_GG2prP8bEQm0iwkPPmmxYS22U9M372nQcaldMCEv0aNQiXsBdZcS6LRytO2xkIY-UmGq"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.N8dgiwi5haNH5kvRxlZTXifa-rB0XN3qfwxKxhOIGXaNCOQj8eLM23RQcEVfaP93GJSZSc4tqnM8RFnZ5unekEYa", former_keys: ["fedbus-public-1.cK2e7-_BUF6Utrj-CQpks4DZWn1bgQtWRLczDN-bgDBiz7GxW94KV5nMkhkwKlgaBzA-odmA9KEITakBm1q_7L1s"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB}]
