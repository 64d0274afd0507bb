"""Request fields that the dialects share. Every number has a finite, closed range."""

from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from engine.messages import MAX_LOGIT_BIASES, Sampling

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 1000


class Body(BaseModel):
    """Null means absent, and unknown fields are accepted."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


def _stop_list(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [item for item in stops if item != ""] if isinstance(stops, list) else stops


Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_stop_list, json_schema_input_type=str | list[str]),
]


class SamplingFields(Body):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MAX_LOGIT_BIASES
    )

    def sampling(self, defaults: Sampling, top_logprobs: int | None) -> Sampling:
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.top_k == -1:  # vLLM's older spelling of "off"
            given["top_k"] = 0
        return replace(defaults, top_logprobs=top_logprobs, **given)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
