version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1._oBzZa47K7JoiYoRQYzjTLH13h_K3Zts9X_AY7EcH3087omwjI33-WDmcKp8akXscKpOuUTyFYAnIu9J0rVVIAx4"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.SMD6SOrWxWELuKzd6bPRYDvivgtndNz5XrkrQ1iAsH9qhS2UHJaNAtZ4OPC05aRhdEf3RPEVMO72UioxbbxWqoAz", former_keys: ["fedbus-public-1.CjBoKy7eKRb8GWYHE4P6uP9vkpyZQBMSS_oMVV8RYEm3EYakqRKy2N9-98V_yYv3jYG36GrP89dWON_db2n3BhA3"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
