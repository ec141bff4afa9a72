import shutil

import pytest


@pytest.fixture
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.parent.name)
