# What all parties agree on. Each keeps an identical copy. It holds no secret.

# Keeps jobs apart: a name and tag carry one value per session.
session: sum-version1-917fd3

# Everyone in the job, each with the public half of its key.
parties:
- role: arbiter
  id: '0'
  public_key: fedbus-public-1.LGHKKkwcO3DTEs6EgdC2HLVOttB98XjHNeiQrc0o41gVFTKBXog0nbnyJuOAxiJDJXaYgAFcuzuprrXaPKyBi52J
- role: site
  id: '1'
  public_key: fedbus-public-1.oRk1ag29Lf8TUUb48nhW9SBbPobF47c6fF6Yg50rpRHEL_4tk8v8PEaz40o4zJc5fd8yWLTrKzuo-jpfPfse0Hhq
- role: site
  id: '2'
  public_key: fedbus-public-1.B6FULS7Bj4i9XLpi0NJ3Yqml9fh97FlGTzsavrZzOHnk-Y1au7YakhZOMC7lRO8EbmXNAqN1ZTV05JP73MvRg2gx

# No message on the broker is larger.
max_message_size: 1MiB
