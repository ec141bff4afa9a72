version: 1
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.zGDzizH12n7jZvZ-KQmihfXlLLUmhWofAaCAoA0TqQlSbek5ASL89fshgTu_tt_dLxpdKFd6bwZ1RNhBTih6HMB0"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.Z3TOUNRE4DYbdVx1Y6f7H3miN3-pvI-_LL603-0y62C7GIuOqU_sk0vHuDJt1Q-kVeztmoe40FCjGFUBubjXdtl5"}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false}
