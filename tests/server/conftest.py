import pytest

from tests.support.checkpoints import qwen_text_folder, smol_folder
from tests.support.scripted import scripted_server


@pytest.fixture(scope="session")
def qwen():
    with scripted_server(qwen_text_folder()) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    with scripted_server(smol_folder()) as server:
        yield server


@pytest.fixture(params=["qwen", "smol"])
def scripted(request):
    """Qwen's template knows tools, and its tags are tokens. Neither is true of SmolLM2."""
    return request.getfixturevalue(request.param)
