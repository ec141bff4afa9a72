version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.OR1PYlR2ITyKGduHR0VLnQf6YWTeknp0RK9YDJtUxg08Si5QTLXOETxDKoJl9pzU2vcTch016b3yVsVrP7uPu9LT"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.qlqQURtdy6SOqPmIsFNyX_dqeYITSi4eylCK6uLMrQvPsWdTgPCUyyGSo5AMfRpyMKq7WM6uBGg2am7qKPO4lsRp", former_keys: ["fedbus-public-1.MaW0EHJfaJyvgoFBUHPxkYo7nIxb2LFPAN5Vb1_w_DOckp3gQ9VsPqNysEhZe3l5fqxkG11z3CbKYhZvt63Rnt2J"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
