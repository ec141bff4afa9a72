version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.Ukb3QpZcUXhpqSwK_yDAozw5r9d1i7UccVr_o7c8PR9Yogj1gYe53STWZkZMcuey3nLkyubJ6egvNKq9zww1G2z_"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.NqyFkIfhQB05Mt6XmJ4IaBVC-iso7x0jQoY9OlgcSDIGjQQO8R8m4itjMr-y3uX4b3n7EyucWQE_tlESl-VpGyp6", former_keys: ["fedbus-public-1.iYknytGbmcIAbt27Y5GcDVzhWXFJ__1kMB2G23enSAHZemlffnRUjbwoq6vxHjDSRNThGSVmMUoG9RutkUfqR0Dz"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
