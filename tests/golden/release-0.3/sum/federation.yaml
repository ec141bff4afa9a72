# What all parties agree on. Each keeps an identical copy. It holds no secret.

# Keeps jobs apart: a name and tag carry one value per session.
session: sum-8532b5

# Everyone in the job, each with the public half of its key.
parties:
- role: arbiter
  id: '0'
  public_key: fedbus-public-1.17YzCPItVfv40r4oCpGvLFpj_vBpYcS59Mp4zXuCnxdzihJaqPG6SSDjxGpfSpZG86U0IZZ2jW_daqVSkCnX2ctw
- role: site
  id: '1'
  public_key: fedbus-public-1.xwkIiNEB0wryDn9CVVwayvHu0G9YB4FnGKMBz_ortGnnbb27dP5FYPMwYUBd3QmYQjAh3pM9AP1Mt_TvCJPolqPt
- role: site
  id: '2'
  public_key: fedbus-public-1.lqwdRMtxjrWQyiyQbp_vdeOQyYYBWbj8xxIdYgI7C0BdRD9C4P1TB5I7mU-OXIaUkljyn51uVJQyzMQSylj-WsvZ

# No message on the broker is larger.
max_message_size: 1MiB
