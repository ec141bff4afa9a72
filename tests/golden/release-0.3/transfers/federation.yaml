version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.dO-iZ-nXHPvVoihN0LZznXfJoMUEWmnxSvObr7ZKVTeSv-5kywdCiPGWJAeMTzuPnI0ggeVSu23uYAHdxfsOFgMK"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.X1hLif5Z2cTqWNH9627PjORjOTKPChmNf8kvIhF_wD2Z1HFrWvSA4LFQ0tJllvQqd-iYgetxwyAEzNsm64rAJu74", former_keys: ["fedbus-public-1.8Q3aVXCcKCdINDQSPIcp1l2qHPD-OFZT6rzeJNW0BERIzFh4-hDkkeG1GE5UlZjrXREuHHS2GuyJ2uusnURNhEQb"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
