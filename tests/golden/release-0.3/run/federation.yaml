version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1._yjO7jqEP9RMnp1x3KQVnSyRgi-6ZQFND0SXixESzWSTJA3kLSTacNnQIhb-q-zSV8CrUmmxXU3ojdEP8zZBuEbI"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.lkP7TxjH1M9X4J0U5Mg2jJAuISJ4Y33cBgxfWlcvjBZCX65lo-0PBNrDrSBzO09zWkjVYzJK9NfsHEpNGOWAWIAO", former_keys: ["fedbus-public-1.hU3es6tEicadd-yvNUReuL0pbKnsg0rKHFqysJTQqAO_l5RKjypp0vAmN19Kjq-DwvtEFzazWHImVsPhiFMNPW5A"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
