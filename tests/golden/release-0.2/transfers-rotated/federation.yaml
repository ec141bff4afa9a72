version: 2
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.dJnbTQdFN9T2SAGwZdHXMIbFM129ePy9Q8b4Aulfjw79PyJaHXnTNdrT9iDxcFuv7ojYOYhhnoYVIZAmtCN0TyVT"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.Q4Q2mzWiqC21TUICNsNJmq57JjDlarD5Zmx2f5bcuFgNvzVJn3gYdQ1VpPqoW6cjUEsYcpWH2xXjkTmtoqIx1Lhd", former_keys: ["fedbus-public-1.26BgdoWIejMgwCsSHFZRVE3mYaZa4NMlOXhlIdhRw0e01vaWgn6qgVB9vpf0_GfYfmlf49pw2j110ethUndFhOii"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB}]
