import time
from contextlib import closing

from federation.relay.store import Store
from mq_backends import Settings, Topic


def test_only_old_litter_is_removed_from_the_embedded_bus(tmp_path, monkeypatch):
    with closing(Store([Settings(url=tmp_path.as_uri())])) as store:
        with store.own() as backend:
            backend.publish(Topic("fedbus-a.b"), b"waiting", keep=True)
        (tmp_path / "notes.txt").touch()
        wanted = set(tmp_path.iterdir())
        (tmp_path / f"{'0' * 16}.draft").touch()
        (tmp_path / f"fedbus-c.{'0' * 16}" / "inner").mkdir(parents=True)
        store.remove_litter()
        assert len(set(tmp_path.iterdir()) - wanted) == 2
        later = time.time() + 7200
        monkeypatch.setattr(time, "time", lambda: later)
        store.remove_litter()
        assert set(tmp_path.iterdir()) == wanted
        assert store.free_bytes() > 0
