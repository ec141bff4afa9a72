version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.D7GEq3IFD8C9egBz2syKGiozHGyMHaubc2RM2q6C_0qMvGZwODqxgH8G59qd5TdZ2W3PXOiKTqqmFpH0-d-VjNBw"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.F6iYL7idF-xV7CWUnNs440z-9tyaIYp0RQcF-ohnOnFORPxFsMtFBHChmexEulfE72SSNJ--D1VAWLBPf9nL5DNd", former_keys: ["fedbus-public-1.JsXM5izMhwPtS06kpa1j4it3J5atV6b1RBBoUX715XL_6gUSuI9a99AUXs9TIZTOrgAXOMz9ii0qF7m2JJA4LyWY"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
