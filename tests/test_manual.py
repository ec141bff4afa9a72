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
    (loops, _serving) = blocks("rounds.md", "python")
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


def test_the_job_with_a_masked_sum(tmp_path):
    (job,), (settings,) = blocks("sums.md", "python"), blocks("sums.md", "yaml")
    arbiter, client = (textwrap.indent(each, " ") for each in job.split("# Each client"))
    (tmp_path / "job.py").write_text(
        "import os, federation\n"
        "initial_model, train, rows = lambda: 100, lambda model: model + 1, range(7)\n"
        "arbiter, clients = 'arbiter:0', [f'client:{number}' for number in range(1, 6)]\n"
        f"if 'arbiter' in os.environ['FEDBUS_CONFIG']:\n{arbiter} print('the model is', model)\nelse:{client}"
    )
    run(["fedbus", "init", "job", "--parties", "arbiter:0,client:1,client:2,client:3,client:4,client:5"], tmp_path)
    with (tmp_path / "job/client-1.yaml").open("a") as file:
        file.write(settings)
    assert "the model is 120.0" in run(["fedbus", "run", "job", "--", "python", "job.py"], tmp_path)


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
