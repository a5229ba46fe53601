"""Request bodies have vLLM's fields, defaults and limits. Other fields are ignored."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

Prompt = str | list[StrictInt]


class RequestBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    add_special_tokens: bool = True
    priority: int = 0
    """The lowest goes first."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class AdapterBody(BaseModel):
    lora_name: str = Field(min_length=1)


class LoadAdapterBody(AdapterBody):
    lora_path: str = Field(min_length=1)


class TokenizeBody(RequestBody):
    prompt: str


class ClassifyBody(RequestBody):
    input: Prompt | Annotated[list[Prompt], Field(max_length=1024)]
    use_activation: bool = True

    @property
    def prompts(self) -> list[Prompt]:
        if isinstance(self.input, str):
            return [self.input]
        tokens = [each for each in self.input if isinstance(each, int)]
        return [each for each in self.input if not isinstance(each, int)] or [tokens]


class StreamOptionsBody(BaseModel):
    include_usage: bool = False


class CompletionBody(RequestBody):
    prompt: Prompt
    n: int = Field(1, ge=1, le=128)
    max_tokens: int = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=4)
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(None, ge=0, le=20)
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptionsBody = StreamOptionsBody()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_only(cls, prompt: object) -> object:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("send one prompt in each request")
            return prompt[0]
        return prompt

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.n > 1 and self.temperature == 0:
            raise ValueError("n must be 1 at temperature 0")
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens must not exceed max_tokens")
        if self.stream and self.prompt_logprobs:
            raise ValueError("prompt_logprobs are not available in a stream")
        return self
