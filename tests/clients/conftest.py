"""The clients have an environment of their own, and the server runs from the project's."""

import os
from pathlib import Path

import pytest

from tests.support import serving

# Before any client is imported: none of them may talk to anything but our server.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session", autouse=True)
def server():
    """Clients find it as a user's would: by the SDKs' environment variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "COMMAND", str(Path(__file__).parents[2] / ".venv/bin/wrenserve"))
        with serving.running_server(
            "HuggingFaceTB/SmolLM2-360M-Instruct", "--max-model-len", 2048
        ) as server:
            for name, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
                patch.setenv(f"{name}_BASE_URL", url)
                patch.setenv(f"{name}_API_KEY", "any")
            yield server
