"""Settings, in groups by the part that owns them. A group's docstring is its title in the help.

Each command takes some of the groups side by side, so flags, keywords and YAML keys stay flat.
"""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, TypeAdapter, field_validator, model_validator

from mtrl.config.base import Commas, DataSource, PathText, Settings, Weight
from mtrl.config.objects import require_objects, with_rows

OWN_KEYS: tuple[str, ...] = ("data", "corpus", "weights")
"""Options of an environment that a config holds as keys of their own."""
_DEFAULT_STEPS = 20
_NOT_IN_SERVER_ARGS = {
    **dict.fromkeys(["--host", "--port", "--uds"], "mtrl chooses the server's address"),
    **dict.fromkeys(["--api-key", "--admin-api-key"], "mtrl gives the server a random key"),
    "--hf-token": "these arguments are stored with the run; set HF_TOKEN instead",
}
_NOT_TEMPLATE_KWARGS = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("conversation", "chat_template", "tokenize"),
}
_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)


class EnvConfig(Settings):
    """The environment."""

    data: DataSource | None = None
    """A file of tasks, or a hub dataset."""
    test_data: DataSource | None = None
    """Held-out tasks, which are used whole. All of data is then trained on."""
    split_by: str | None = None
    """A column of the data. Tasks that share its value are all trained on, or all held out."""
    corpus: PathText | None = None
    """Passages to search: a file, a folder, a hub dataset, or a retriever's URL."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Environment options, as in --options.max_turns 6."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for reward functions, as in --weights.evidence 0.2."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of tasks, the sampling and new weights."""

    @field_validator("options")
    @classmethod
    def _read_rows_once(cls, options: dict[str, Any]) -> dict[str, Any]:
        return with_rows(options)

    @model_validator(mode="after")
    def _one_place_for_each_key(self) -> Self:
        for key in OWN_KEYS:
            if key in self.options:
                raise ValueError(f"give {key} as a setting of its own, not among the options")
        for key in ("test_data", "split_by"):
            if key in self.options and getattr(self, key) is not None:
                raise ValueError(f"give {key} as a setting or among the options, not as both")
        return self

    def env_options(self) -> dict[str, Any]:
        """The keywords for `gym.make`."""
        named = {key: getattr(self, key) for key in ("data", "test_data", "split_by", "corpus")}
        named |= {"weights": self.weights or None}
        options = self.options | {key: value for key, value in named.items() if value is not None}
        require_objects(options)
        return options


class WorkerSettings(Settings):
    """Where environments run."""

    env_workers: int = Field(0, ge=0, le=4096)
    """How many Ray actors host the environments, for each rank. It needs the extra ray."""
    ray_address: str | None = Field(None, pattern=r"^(auto|[^/\s]+:\d+)$")
    """The cluster for env_workers, as HOST:PORT or auto. By default Ray runs on this machine."""


class ModelSettings(Settings):
    """The model."""

    model: PathText = "ibm-granite/granite-4.0-350m"
    """A hub name, a model's folder, a PEFT adapter, a run, one of its checkpoints, or tiny."""
    models: dict[str, PathText] = Field(default_factory=dict)
    """In a game, who takes a role in place of model. It may be scripted or URL#model."""
    tool_format: Literal["auto", "native", "tags"] = "auto"
    """How tools are shown and called. auto is the model's own format if it has one, else tags."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, as in --chat-template-kwargs.enable_thinking false."""
    load_in_4bit: bool = False
    """Hold the frozen weights in NF4, as QLoRA does. It needs the extra bitsandbytes."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """Where the model runs; by default the first of these that the machine has."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """By default bf16 on CUDA, else fp32. On a new CPU bf16 is faster, but less exact."""
    prefix_tree: bool = True
    """Compute shared prefixes once. If it is off, each sequence is computed alone."""
    parallel_episodes: int = Field(64, ge=1)
    """How many episodes are sampled at a time. On CUDA the default is 256."""
    kv_cache_gb: float | None = Field(None, gt=0)
    """The most memory that the sampler's KV cache takes. By default it follows free memory."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_plain_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name, value in variables.items():
            if not name.isidentifier() or name in _NOT_TEMPLATE_KWARGS:
                raise ValueError(f"{name!r} is not a variable that can be given to a template")
            _JSON.validate_python(value)
        return variables


class LimitSettings(Settings):
    """An episode's limits."""

    max_turn_tokens: int = Field(1024, ge=1)
    """The most tokens sampled in a turn. By default, training fits it to the model's own turns."""
    max_episode_tokens: int | None = Field(None, ge=1)
    """The most tokens sampled in an episode."""
    max_context_tokens: int | None = Field(None, ge=1)
    """The most tokens in the context. The model's own limit always holds."""
    max_observation_tokens: int = Field(2048, ge=16)
    """The most tokens of one tool result. A longer one is shortened."""
    thinking_budget: int | None = Field(None, ge=0)
    """The most tokens of thinking in a turn. The model then has max_turn_tokens to act."""
    episode_thinking_budget: int | None = Field(None, ge=0)
    """The most tokens of thinking in a whole episode."""
    length_cost: float = Field(0.0, ge=0)
    """A penalty for each sampled token, which is taken from the outcome reward."""
    keep_turns: int | None = Field(None, ge=0)
    """Show the model only the task and this many of the last turns. 0 shows all."""
    keep_results: int | None = Field(None, ge=0)
    """Show the tool results of only this many of the last turns."""
    summarise_every: int | None = Field(None, ge=0)
    """After this many turns, have the model write a summary that replaces them."""
    max_episode_seconds: float | None = Field(None, gt=0)
    """How long an episode may take. A tool or a hook that hangs is then given up on."""
    max_episode_cost: float | None = Field(None, gt=0)
    """What an episode may cost, at input_price, output_price and call_price."""
    input_price: float = Field(0.0, ge=0)
    """The price of a million tokens that the model reads."""
    output_price: float = Field(0.0, ge=0)
    """The price of a million tokens that the model writes."""
    call_price: float = Field(0.0, ge=0)
    """The price of one tool call, counted towards max_episode_cost."""

    @model_validator(mode="after")
    def _has_a_price(self) -> Self:
        if self.max_episode_cost and not (self.input_price or self.output_price or self.call_price):
            raise ValueError("max_episode_cost needs input_price, output_price or call_price")
        return self


class SamplerKeys(Settings):
    """Inference servers."""

    sampler: Literal["auto", "local", "vllm", "sglang"] = "auto"
    """The built-in sampler, or a server that mtrl starts. On CUDA, auto takes vLLM if installed."""
    server_program: PathText | None = None
    """The path of the vllm or sglang program, if it is not on the PATH."""
    server_args: str | None = None
    """More arguments for that program, as in --server-args="--max-num-seqs 512"."""
    server_gpus: int | None = Field(None, ge=0)
    """How many spare GPUs the server takes. With 0, it shares the trainer's."""

    @property
    def running_server(self) -> tuple[str, str] | None:
        """The kind and the URL of a server that the user has started."""
        return None

    @field_validator("server_args")
    @classmethod
    def _leaves_address_and_keys_alone(cls, text: str | None) -> str | None:
        for word in shlex.split(text or ""):
            flag = word.partition("=")[0].replace("_", "-")
            if flag in _NOT_IN_SERVER_ARGS:
                raise ValueError(f"leave out {flag}: {_NOT_IN_SERVER_ARGS[flag]}")
        return text


class ClusterSettings(SamplerKeys):
    """Several GPUs, and servers that are running."""

    fsdp: bool = False
    """With several ranks, give each a slice of the model's layers instead of a copy."""
    vllm_url: str | None = None
    """Sample on this vLLM server, which must be able to read the run's folder."""
    sglang_url: str | None = None
    """Sample on this SGLang server, which must be able to read the run's folder."""
    max_staleness: int = Field(1, ge=0)
    """With a server, the steps by which sampling may run ahead of training."""

    @property
    def running_server(self) -> tuple[str, str] | None:
        urls = {"vllm": self.vllm_url, "sglang": self.sglang_url}
        return next(((kind, url) for kind, url in urls.items() if url), None)

    @model_validator(mode="after")
    def _names_one_sampler(self) -> Self:
        if self.vllm_url and self.sglang_url:
            raise ValueError("give vllm_url or sglang_url, not both")
        if (server := self.running_server) and self.sampler not in ("auto", server[0]):
            raise ValueError(f"{server[0]}_url does not go with the sampler {self.sampler}")
        return self


class LoraSettings(Settings):
    """The LoRA."""

    lora_rank: int = Field(16, ge=0)
    """The rank of the LoRA; 0 trains every weight."""
    lora_alpha: float | None = Field(None, gt=0)
    """The LoRA's output is scaled by this over its rank. By default it is twice the rank."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the LoRA's input, in supervised steps. RL needs the model that sampled."""
    lora_target_modules: Annotated[list[str], Commas] = Field(default_factory=list)
    """The layers that get a LoRA, as in q_proj,v_proj. By default every linear layer does."""


class OptimizerSettings(Settings):
    """The optimiser and its memory."""

    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to zero over the steps after the supervised warm-up."""
    lr_warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly over this many of the first steps."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The distinct tokens in one backward pass. By default 1,152, and on CUDA what fits."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass: far less memory, for more time."""
    average_weights: bool = False
    """End on an average of the late steps' weights, which evens out their swings."""


class WarmupSettings(Settings):
    """The warm-up, and sft."""

    warmup: int = Field(96, ge=0)
    """Demonstrations in the warm-up. By default a model that can already act gets none."""
    demos: PathText | None = None
    """A JSON Lines file of chats, or a run's folder, in place of the environment's expert."""
    max_demos: int | None = Field(None, ge=1)
    """The most different demonstrations that may be used. A longer warm-up or sft repeats them."""
    start_seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the making of the model tiny, and which demonstrations max_demos keeps."""
    sft_batch_size: int = Field(2, ge=1)
    """Demonstrations per supervised step."""
    sft_learning_rate: float | None = Field(None, gt=0)
    """The supervised learning rate: by default 5e-5, or with LoRA up to 1e-3, to suit the model."""


class LoopSettings(Settings):
    """A run's length, scores and logs."""

    steps: int | None = Field(None, ge=0)
    """Steps after the warm-up: by default 20, or for sft one pass over --demos."""
    token_budget: int | None = Field(None, ge=1)
    """Stop with the step that brings the sampled tokens to this many."""
    eval_episodes: int = Field(120, ge=1)
    """How many held-out tasks are scored before the warm-up, after it, and at the end."""
    checkpoint_seconds: float = Field(30, ge=0)
    """The least time between checkpoints; 0 saves after every step."""
    log_to: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics to this tracker."""

    @property
    def step_limit(self) -> int | None:
        return _DEFAULT_STEPS if self.steps is None and not self.token_budget else self.steps


class GameSettings(Settings):
    """Games."""

    learners: Annotated[list[str], Commas] = Field(default_factory=list)
    """In a game, the roles that learn. By default all do that have a local model."""
    self_play: bool = False
    """In a game, one policy takes every role."""
    alternate: int = Field(0, ge=0)
    """In a game, the roles learn in turn, for this many steps each. With 0 all learn at once."""
    partner_pool: int = Field(0, ge=0)
    """Keep this many past versions of each role, and use them in half of the batches."""
    pool_every: int = Field(5, ge=1)
    """The steps between two past versions in the partner pool."""
