"""One HTML page about a session or one of its runs, from the audit logs of any of its parties.

`history` turns records into `transfers`, `waits`, `sums`, `runs` and `incidents`, and `totals` adds those up. `page`
lays out the sections of `overview` and `details`, which are made of `cells` and `markup`. The page's one script draws
the marks that `timeline` lists.
"""

from federation.audit.report.history import read_history
from federation.audit.report.page import render_page
from federation.audit.report.totals import summarise

__all__ = ["read_history", "render_page", "summarise"]
