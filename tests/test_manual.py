"""The manual's commands and examples run as they are written."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.testbed.servers import free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(
        rf"^( *)```{language}\n(.*?)^ *```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )
    return [re.sub(f"(?m)^{indent}", "", text) for indent, text in found]


def run(command, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_the_tutorial(tmp_path):
    (_installing, *commands), (program,) = blocks("tutorial.md", "sh"), blocks("tutorial.md", "python")
    (tmp_path / "train.py").write_text(program)
    output = run(["bash", "-ec", "".join(commands).replace("8443", str(free_port()))], tmp_path)
    assert "ok       login: the relay lists our key" in output
    assert "South has crashed." in output
    assert "logs agree" in output
    runs = {}
    for site, run_id, number, result in re.findall(r"(north|south), run (\S+), round (\d+): (.*?bias [-.\d]+)", output):
        runs.setdefault(run_id, {}).setdefault(site, []).append((int(number), result))
    resumed, second, abandoned, fresh, relayed = runs.values()
    assert len(abandoned["south"]) == 4
    for each in resumed, second, fresh, relayed:
        assert each["north"] == each["south"]
        assert [number for number, _ in each["south"]] == list(range(1, 11))
        assert float(each["south"][-1][1].partition("%")[0]) > 90
    assert len({each["south"][0] for each in runs.values()}) == 5


def test_the_loops_of_training_rounds(tmp_path):
    (loops,) = blocks("runs.md", "python")
    arbiter, client = (textwrap.indent(each, " ") for each in loops.split("# Each client"))
    (tmp_path / "job.py").write_text(
        "import os, statistics, federation\n"
        "initial_model, train, average = lambda: 100, lambda model: model + 1, statistics.mean\n"
        "arbiter, clients, rounds = 'arbiter:0', ['client:1', 'client:2'], 4\n"
        f"if 'arbiter' in os.environ['FEDBUS_CONFIG']:\n{arbiter} print('the model is', model)\nelse:{client}"
    )
    once = "fedbus run job --session same -- python job.py\n"
    output = run(["bash", "-ec", f"fedbus init job --parties arbiter:0,client:1,client:2\n{once * 2}"], tmp_path)
    assert output.count("the model is 104") == 2


def test_the_job_of_the_readme_under_the_rules_for_masked_sums(tmp_path):
    (program,), (commands,) = blocks("../README.md", "python"), blocks("../README.md", "sh")
    (rules,) = blocks("sums.md", "yaml")
    _installing, setting_up, running = commands.splitlines()
    (tmp_path / "train.py").write_text(program)
    run(["bash", "-ec", setting_up], tmp_path)
    with (tmp_path / "job/hospital-1.yaml").open("a") as file:
        file.write(rules)
    assert "the model is [ 1.  -2.   0.5]" in run(["bash", "-ec", running], tmp_path)


def test_the_examples_of_tables(tmp_path):
    (tmp_path / "examples.py").write_text("".join(blocks("tables.md", "python")))
    assert "2 [{'id': '00124', 'age': 45}]" in run(["python", "examples.py"], tmp_path)


def test_the_reference(tmp_path):
    (commands,) = blocks("api.md", "sh")
    (tmp_path / "examples.py").write_text("".join(blocks("api.md", "python")))
    run(["bash", "-ec", f"{commands}python examples.py"], tmp_path)


def test_the_runbook(tmp_path):
    job = "fedbus init job --parties guest:9999,host:10000\necho 'staging: {keep_for: 7d}' >> job/guest-9999.yaml\n"
    sent = "printf 'a\\n1\\n' > sales.csv\nfedbus send job/guest-9999.yaml sales.csv --to host:10000 --name sales\n"
    output = run(["bash", "-ec", job + sent + "".join(blocks("consortium.md", "sh"))], tmp_path)
    assert "'sales' '0', as a table" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("federation/**/*.py"), *ROOT.glob("mq_backends/**/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
