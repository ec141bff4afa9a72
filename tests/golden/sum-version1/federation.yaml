# What all parties agree on. Each keeps an identical copy. It holds no secret.

# Keeps jobs apart: a name and tag carry one value per session.
session: sum-version1-eb56c1

# Everyone in the job, each with the public half of its key.
parties:
- role: arbiter
  id: '0'
  public_key: fedbus-public-1.F44nWHeMiqsl3ZlJ_nnlZ_IfKzQckoFhnbOeVb4bZQ2rJTOaaa8XNuSeCknV2L1QUgH61uqZfm5LkuBqUbYZOZoW
- role: site
  id: '1'
  public_key: fedbus-public-1.CRHwZqjRgaDdvxH90EvVbHSu_vRVhZ1CpxFtjFDEInwMvR3zAT5-S8V3z2tPFJJrQ3u3OyNqrPTHlr3bX-iBi0ci
- role: site
  id: '2'
  public_key: fedbus-public-1.LOYUVwjEn3uJExYPB6egtV5sbgyv22XboPr2i0juXX8Ic0grLwGaM5UC93KgzsblBs18GP2SozoqGkDmY6F0Q0Sk

# No message on the broker is larger.
max_message_size: 1MiB
