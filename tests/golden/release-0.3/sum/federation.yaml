# What all parties agree on. Each keeps an identical copy. It holds no secret.

# Keeps jobs apart: a name and tag carry one value per session.
session: sum-4db687

# Everyone in the job, each with the public half of its key.
parties:
- role: arbiter
  id: '0'
  public_key: fedbus-public-1.PTw8lQlX16cCFv0twci_Be9Cm0ij0YR4e-BWhcGUUHwivZLtxdRm9Vo_wYmtdFe1mH_zr7f5TqSq07JI32QsRGWH
- role: site
  id: '1'
  public_key: fedbus-public-1.u6ZXajErxMnk6vJbkGKcANYIxIjPD2ZnaJRVLgVe-gQSyBjgpbbxxf77_WUSe1JOfR-0cDrBzD4tkSFV86HtWUGV
- role: site
  id: '2'
  public_key: fedbus-public-1.e0mcNGRM_byMpfUp1ogU8m2-MINa16FAzsQmHRzlZFG0UfurxC3OgGHN5Zut9gu6B6YS3EBnuX8YyJsKJYRgrVII

# No message on the broker is larger.
max_message_size: 1MiB
