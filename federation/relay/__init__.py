"""`fedbus relay`: a front door, over HTTPS, to a backend. `mq_backends/https/protocol.py` says what it is asked.

    server -> request -> routes -> logins -> login -> intake -> quota -> backend -> outlet

`service` puts these together. `members` follows the file, `sessions` removes the abandoned ones, and `store` is the
relay's own way to the backend. Each connection has a thread: TLS under asyncio is slower, and takes more memory.
"""

import logging

log = logging.getLogger("federation.relay")
