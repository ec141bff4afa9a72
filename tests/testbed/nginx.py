"""A private nginx, from conda-forge, that ends TLS in front of an HTTP server."""

import os
from pathlib import Path

from tests.testbed.programs import conda_forge
from tests.testbed.servers import Server, free_port, is_listening, wait_until


class Nginx:
    """Apart from `directives`, which go into the location, its limits, timeouts and buffering are the stock ones."""

    def __init__(
        self, folder: Path, upstream_url: str, cert: Path, key: Path, path: str = "/fedbus/", directives: str = ""
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder.resolve(), free_port()
        self.url = f"https://localhost:{self.port}{path.rstrip('/')}"
        # Root's workers would become nobody, who cannot enter a private folder to buffer a large body.
        user = "user root root;" if os.geteuid() == 0 else ""
        buffers = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
        (folder / "nginx.conf").write_text(f"""
            daemon off;
            pid nginx.pid;
            {user}
            events {{}}
            http {{
                access_log access.log;
                {buffers}
                server {{
                    listen 127.0.0.1:{self.port} ssl;
                    ssl_certificate "{cert.resolve()}";
                    ssl_certificate_key "{key.resolve()}";
                    location {path} {{ proxy_pass {upstream_url}; {directives} }}
                }}
            }}
        """)
        self._server: Server | None = None

    def start(self, *, wait: bool = True) -> None:
        # The one in `bin` is a script that sets a prefix of its own.
        program = conda_forge("nginx", "nginx").parent / "sbin" / "nginx"
        self._server = Server(
            [program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"], self.folder / "output.log"
        )
        if wait:
            self._server.wait_until(lambda: is_listening(self.port))

    def kill(self) -> None:
        if self._server:
            self._server.kill()
            wait_until(lambda: not is_listening(self.port), "the killed worker to let go of its port")

    def requests(self) -> list[str]:
        """The access log. A request appears when it has ended."""
        return (self.folder / "access.log").read_text().splitlines()
