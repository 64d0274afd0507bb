"""The shapes of load that a server is measured under."""

from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType


class Name(StrEnum):
    SOLO = "solo"
    CROWD = "crowd"
    LONG = "long"
    SHARED = "shared"


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int  # of a whole prompt, with the chat template
    output_tokens: int  # a limit: the model may stop sooner
    common_tokens: int = 0  # how many of the prompt's first tokens all requests share
    open_questions: bool = False  # otherwise tasks about a passage of prose


WORKLOADS = MappingProxyType(
    {
        Name.SOLO: Workload(1, 6, prompt_tokens=40, output_tokens=128, open_questions=True),
        Name.CROWD: Workload(32, 64, prompt_tokens=200, output_tokens=128),
        Name.LONG: Workload(1, 2, prompt_tokens=4200, output_tokens=64),
        Name.SHARED: Workload(16, 32, prompt_tokens=1975, output_tokens=96, common_tokens=1940),
    }
)

# Not measured: lets a server compile and allocate for a batch and for a lone stream.
WARM_UP = (
    Workload(32, 32, prompt_tokens=64, output_tokens=16),
    Workload(1, 1, prompt_tokens=300, output_tokens=16),
)
