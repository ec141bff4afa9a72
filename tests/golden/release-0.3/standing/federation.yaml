version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.c-QlowoYSAUwfKJnKQ7iFlKHzKS-wraKiIQFr7roxDOM-fJ4aA7uIyA0quJ2emlKvufXPLyiDIB_Dxa49iMw2vQc"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.tCnUsDaKLbcouqrchPi2ykO5nm32TdyvVM5peUkW7wg73MMxRT2CqFUYjWgCbb9Gg3RjK06fwl1r6noOXrZgK1-M", former_keys: ["fedbus-public-1.axTHDn2k1y89fnmEbUACBgsNYvrD-Y0l3bql2NVp82AwW03H_rkPACatCYHzkQgmcewvow6Hq4My3L6nSGAie9zE"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
