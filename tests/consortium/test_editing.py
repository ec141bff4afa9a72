"""`fedbus member` edits party files as people write them."""

import pytest
from click.testing import CliRunner

from federation.cli import main
from federation.config.schema import load_public_keys
from federation.wire.keys import PrivateKey

A, B, C, D, E = (PrivateKey(bytes([number]) * 64).public for number in range(1, 6))
LAYOUTS = {
    "blocks": f"""\
session: s  # kept
parties:
  # kept - too
  - role: guest
    id: 0010
    public_key: {A}  # kept
  - role: host
    public_key: "{B}"
    id: 2
# kept
window: 1MiB
""",
    "unindented, with no last newline": f"parties:\n- {{role: guest, id: 0010, public_key: {A}}}  # kept\n"
    f"- {{role: host, id: 2, public_key: {B}}}",
    "one line": f"parties: [{{role: guest, id: 0010, public_key: {A}}}, "
    f"{{role: host, id: 2, public_key: {B}}},]  # kept\n",
}


def member(*arguments):
    return CliRunner().invoke(main, ["member", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_list_changes(tmp_path, text, encoding, newline):
    (shared := tmp_path / "shared.yaml").write_text(text, encoding, newline=newline)
    shared.chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(shared)
    (own := tmp_path / "own.yaml").write_text("_base_: link.yaml\n")
    before = shared.read_bytes()
    assert member("add", own, "clinic:007", C).exit_code == 0
    assert load_public_keys(own) == {"guest:0010": [A], "host:2": [B], "clinic:007": [C]}
    assert member("remove", own, "clinic:007").exit_code == 0
    assert shared.read_bytes() == before
    for key in D, E:
        assert member("key", own, "host:2", key).exit_code == 0
    assert load_public_keys(own) == {"guest:0010": [A], "host:2": [E, B, D]}
    assert shared.read_text(encoding).count("# kept") == text.count("# kept")
    assert member("remove", own, "guest:0010").exit_code == 0
    assert load_public_keys(own) == {"host:2": [E, B, D]}
    assert (link.is_symlink(), shared.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("add", "host:2", C), "already lists"),
        (("add", "host:3"), "have keys"),
        (("add", "host:3", B), "another party"),
        (("add", "host:3", PrivateKey(bytes(64)).reveal()), "that is a private key"),
        (("add", "host:3", str(C)[:-5]), "key"),
        (("remove", "host:3"), "does not list"),
        (("remove", "guest:0010"), "cannot leave its own"),
        (("key", "host:3", C), "does not list"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, arguments, complaint):
    (file := tmp_path / "own.yaml").write_text(text := LAYOUTS["blocks"] + "party: guest:0010\n")
    run = member(arguments[0], file, *arguments[1:])
    assert (run.exit_code, file.read_text()) == (1, text)
    assert complaint in run.stderr
    assert "fedbus-private" not in run.output


def test_parties_without_keys_and_a_list_that_is_an_alias(tmp_path):
    (file := tmp_path / "own.yaml").write_text("parties: [guest:1]\n")
    assert member("add", file, "a b#:2").exit_code == 0
    assert file.read_text() == 'parties: [guest:1, "a b#:2"]\n'
    file.write_text(text := "party: &me guest:1\nparties:\n- host:2\n- *me\n")
    assert "do it by hand" in member("add", file, "host:3").stderr
    assert file.read_text() == text


@pytest.mark.parametrize("first", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("later", ["\r\n", "\n", "\r"])
def test_lines_that_another_program_appended(tmp_path, first, later):
    start, end = f"parties:{first}- guest:1", f"{later}egress: []{later}"
    (file := tmp_path / "own.yaml").write_bytes(f"{start}{first}- host:2{end}".encode())
    assert member("remove", file, "host:2").exit_code == 0
    assert file.read_bytes().decode() == start + end
