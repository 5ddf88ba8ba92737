"""What a judge asks, and whom."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mtrl.rewards.judges.questions import Question
from mtrl.servers import chat_address
from mtrl.settings import PathText, Settings


class BackendSettings(Settings):
    model: PathText | None = None
    """A hub name or a folder; with `base_url`, the server's name for it."""
    base_url: str | None = None
    """Of an OpenAI-compatible server, such as http://localhost:8000/v1."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    key_variable: str = "OPENAI_API_KEY"
    concurrency: int = Field(8, ge=1, le=1024)
    timeout: float = Field(60, gt=0)
    """Seconds for one request."""
    retries: int = Field(4, ge=0, le=20)
    max_calls: int | None = Field(None, ge=0)
    max_cost: float | None = Field(None, ge=0)
    input_price: float = Field(0, ge=0)
    """Of a million tokens."""
    output_price: float = Field(0, ge=0)
    cache: bool = True

    @model_validator(mode="after")
    def _can_be_kept_to(self) -> Self:
        if self.max_cost is not None and not (self.input_price or self.output_price):
            raise ValueError("max_cost needs input_price and output_price")
        if self.base_url and not self.model:
            raise ValueError("base_url needs the name of a model that is served there")
        if self.base_url:
            chat_address(self.base_url, "base_url")
        return self


class JudgeSettings(BackendSettings):
    questions: PathText | tuple[Question, ...] | None = None
    """A shipped set's name, a YAML file, or a list."""
    constitution: PathText | tuple[Question, ...] | None = None
    rank: str | None = None
    """What makes one episode better than another."""
    show_thinking: bool = False
    max_chars: int = Field(4000, ge=100)
    """Of each field that the judge is shown. The middle of a longer one is left out."""

    @model_validator(mode="after")
    def _asks_in_one_way(self) -> Self:
        if sum(bool(way) for way in (self.questions, self.constitution, self.rank)) != 1:
            raise ValueError("a judge takes exactly one of questions, constitution and rank")
        return self
