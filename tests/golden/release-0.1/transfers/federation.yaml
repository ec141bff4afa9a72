version: 1
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.PWMhE78svt69x5XDwBqGgzzGPxwLX4qv_lfCcXOQeB-0pAwwHwOQVwOtrLQMUCdtftCkcpvK77KuFUgK0c-9WmHx"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.wMHZBcweFMQ67WANZvAZh5sXOmHXW-1QtoTlW1TPblKuMTqxm3yjKUtMNaTgNBtEoDESJVa_Ub9Oe9JQ8wVMed5V"}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false}
