"""Writes down what a `Grid` does, in words that do not depend on ids or on the time.

Flower starts a process for each message that a node runs, so each one here serves several findings.
"""

import json
import os
import time
from pathlib import Path

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()


def wait_until(condition):
    deadline = time.monotonic() + 150
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)
    return result


def order(node, name, ttl=None, **more):
    return Message(RecordDict({"order": ConfigRecord({"name": name} | more)}), node, "query", ttl=ttl, group_id="7")


def expiry(about):
    return about.created_at + about.ttl


class Probe:
    def __init__(self, grid, context):
        self.grid, self.context, self.ids = grid, context, []
        wait_until(lambda: len(list(grid.get_node_ids())) == 2)
        self.first, self.second = grid.get_node_ids()

    def push(self, *messages):
        return list(self.grid.push_messages(list(messages)))

    def push_brief(self, node, name):
        """With the shortest ttl that a busy machine allows."""
        for ttl in 1, 4, 16, 64:
            if not self.is_refused(message := order(node, name, ttl)):
                return message.metadata
        raise TimeoutError

    def is_refused(self, message):
        try:
            self.push(message)
        except Exception:
            return True
        return False

    def reply_to(self, message_id):
        (reply,) = wait_until(lambda: list(self.grid.pull_messages([message_id])))
        return reply

    def describe(self, reply, message_id):
        about, names = reply.metadata, {self.first: "first", self.second: "second"}
        self.ids.append(about.message_id)
        return {
            "route": [names.get(node, node) for node in (about.src_node_id, about.dst_node_id)],
            "kind": [about.message_type, about.group_id],
            "error": reply.error.code if reply.has_error() else None,
            "answers it": about.reply_to_message_id == message_id,
            "has an id of its own": about.message_id not in ("", message_id),
            "is of this run": about.run_id == self.context.run_id,
            "hours to live": round(about.ttl / 3600),
        }

    def pulled(self, *message_ids):
        return [self.describe(reply, message_ids[0]) for reply in self.grid.pull_messages(list(message_ids))]

    def queue(self):
        """The first node is held at one message, while more pile up."""
        held = order(self.first, "held")
        yield "before the timeout", len(list(self.grid.send_and_receive([held], timeout=0.1)))
        late = held.metadata.message_id
        yield "not yet answered", self.pulled(late)
        brief, unread = self.push_brief(self.first, "expired"), self.push_brief(self.second, "unread")
        small = order(self.first, "small")
        ids = self.push(order(self.first, "large", load=os.urandom(8 << 20)), small)
        small.content["order"]["name"] = "changed after the push"
        yield "the message is given its id", small.metadata.message_id == ids[1]
        wait_until(lambda: time.time() > max(expiry(brief), expiry(unread)))
        Path(self.context.run_config["folder"], "go-on").touch()
        reply = self.reply_to(ids[1])
        seen = dict(reply.content["seen"])
        yield "order", seen.pop("names")
        yield "a reply", self.describe(reply, ids[1])
        yield "the reply expires with the message", abs(expiry(reply.metadata) - expiry(small.metadata)) < 0.01
        yield "the reply is the newer", reply.metadata.created_at > small.metadata.created_at
        for key in "message_id", "created_at", "ttl", "run_id", "src_node_id", "dst_node_id", "group_id":
            yield f"the client sees the {key}", seen.pop(key) == getattr(small.metadata, key)
        yield "the client's context", seen.pop("context") == [self.context.run_id, self.first, self.context.series_id]
        yield "the client's settings", seen
        yield "after the timeout, named twice", self.pulled(late, late)
        yield "pulled again", self.pulled(late)
        yield "expired in the queue", self.pulled(brief.message_id)
        yield "pulled after its ttl", self.pulled(unread.message_id)

    def mistakes(self):
        yield "an unknown id", self.pulled("unknown")
        yield "nothing", [self.push(), self.pulled(), list(self.grid.send_and_receive([]))]
        yield "the id for an unknown node", self.push(order(4711, "astray"))
        replies = self.grid.send_and_receive([order(4711, "astray")])
        yield "an unknown node", [self.describe(reply, "") for reply in replies]
        (old := order(self.first, "old", ttl=5)).metadata.created_at -= 10
        answer = Message(RecordDict(), reply_to=order(self.first, "question"))
        yield "refused", [self.is_refused(each) for each in (old, answer, order(self.first, "negative", ttl=-1))]

    def failures(self):
        (failing,) = self.push(order(self.second, "raise"))
        yield "an exception", self.describe(self.reply_to(failing), failing)
        ids = self.push(twice := order(self.second, "refuse"), twice)
        replies = {each: self.reply_to(each) for each in dict.fromkeys(ids)}
        yield "pushed twice", [reply.error.reason for reply in replies.values()]
        yield "each id is answered", all(reply.metadata.reply_to_message_id == each for each, reply in replies.items())
        yield "an error reply", self.describe(replies[ids[0]], ids[0])
        yield "the state after an exception", replies[ids[0]].error.reason

    def surroundings(self):
        context, run = self.context, self.grid.run
        yield "run", [run.fab_id, run.fab_version, list(run.override_config), run.primary_task_type]
        yield "the run's ids", [run.run_id == context.run_id, run.series_id == context.series_id, bool(run.series_id)]
        run.run_id = 0
        yield "the run is a copy", self.grid.run.run_id == context.run_id
        yield "context", [context.node_id, context.node_config, list(context.run_config), list(context.state)]
        yield "nodes", [[node.node_id in (self.first, self.second), node.status] for node in self.grid.get_nodes()]
        yield "no two replies share an id", len(set(self.ids)) == len(self.ids)


@server.main()
def main(grid, context):
    probe = Probe(grid, context)
    findings = dict([*probe.queue(), *probe.mistakes(), *probe.failures(), *probe.surroundings()])
    Path(context.run_config["folder"], "findings").write_text(json.dumps(findings))


@client.query()
def query(message, context):
    name, about = message.content["order"]["name"], message.metadata
    own = context.state.setdefault("own", ConfigRecord({"names": []}))
    if name != "unread":  # Whether it runs before it expires is a matter of speed.
        own["names"] = [*own["names"], name]
    if name == "held":
        wait_until(Path(context.run_config["folder"], "go-on").exists)
    if name == "raise":
        raise ValueError
    if name == "refuse":
        return Message(Error(42, " ".join(own["names"])), reply_to=message)
    seen = {key: getattr(about, key) for key in ("message_id", "created_at", "ttl", "group_id")}
    seen |= {key: getattr(about, key) for key in ("run_id", "src_node_id", "dst_node_id")}
    seen |= {"names": own["names"], "context": [context.run_id, context.node_id, context.series_id]}
    seen |= {"node_config": sorted(context.node_config), "run_config": list(context.run_config)}
    return Message(RecordDict({"seen": ConfigRecord(seen)}), reply_to=message)
