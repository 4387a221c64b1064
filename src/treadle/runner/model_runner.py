"""Runs the scheduler's steps on the CPU back end."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import FORWARD_ROWS, LOGIT_ROWS, CpuBackend, CpuModel
from treadle.backends.cpu.sampler import sampling_rules
from treadle.config.model_config import ModelConfig, load_model_config
from treadle.config.model_files import fetch_metadata, fetch_weights
from treadle.errors import ModelError, RequestError
from treadle.messages import TokenizedRequest, TokenLogprob
from treadle.models.checkpoint import Checkpoint
from treadle.models.registry import check_supported
from treadle.models.weights import Weights
from treadle.runner.batches import cut_into_batches
from treadle.runner.interface import Chunk, ChunkResult

if TYPE_CHECKING:
    from treadle.runner.grammar import Grammars

_CHOOSE = -1  # in place of a token to score
_Draw = tuple[_native.SamplingRules, int, int, list[int], bytes]


class ModelRunner:
    max_steps_in_flight = 1
    free_tokens_per_step = 8

    def __init__(
        self,
        *,
        model_path: str,
        revision: str | None = None,
        quantization: str | None = None,
        threads: int,
        num_pages: int,
    ) -> None:
        self._folder = fetch_metadata(model_path, revision)
        self._config = load_model_config(self._folder)
        self._quantization = quantization
        self._threads = threads
        self._backend = CpuBackend(threads, num_pages, self._config.layer_caches)
        self._model = self._load(self._config, model_path, revision)
        self._rules: dict[str, _native.SamplingRules] = {}

    def describe(self) -> dict[str, object]:
        return {
            "kernels": self._backend.kernels,
            "threads": self._threads,
            "weight_bytes": self._model.weight_bytes,
        }

    def add(self, request: TokenizedRequest) -> None:
        self._rules[request.key] = sampling_rules(request)
        if request.sampling.grammar:
            self._grammars.add(request)

    def is_ready(self, request: TokenizedRequest) -> bool:
        return not request.sampling.grammar or self._grammars.is_ready(request.key)

    def remove(self, request: TokenizedRequest) -> None:
        self._rules.pop(request.key, None)
        if request.sampling.grammar:
            self._grammars.remove(request.key)

    def submit(self, chunks: list[Chunk]) -> Callable[[], list[ChunkResult]]:
        results = [ChunkResult() for _ in chunks]
        for batch in cut_into_batches(chunks, FORWARD_ROWS):
            self._model.forward(batch.spans, batch.wanted_rows)
            for first in range(0, len(batch.targets), LOGIT_ROWS):
                targets = batch.targets[first : first + LOGIT_ROWS]
                logits = self._model.logits(first, len(targets))
                draws = [self._draw(chunks[i], position, results[i]) for i, position in targets]
                drawn = _native.sample(self._backend.cpu, logits, draws)
                for (i, position), token in zip(targets, drawn, strict=True):
                    self._record(chunks[i], position, TokenLogprob(*token), results[i])
        return lambda: results

    def update_weights(self, model_path: str) -> None:
        config = load_model_config(fetch_metadata(model_path))
        # The limits, the KV memory and the tokenizer workers were all set up from the old config.
        old = self._config
        if replace(config, raw={}, dtype="") != replace(old, raw={}, dtype=""):
            changed = [key for key, value in vars(config).items() if value != vars(old)[key]]
            names = ", ".join(key for key in changed if key not in ("raw", "dtype"))
            raise ModelError(f"{model_path} differs from the running model in: {names}")
        try:
            self._model = self._load(config, model_path, None)
        except (MemoryError, OSError) as error:
            raise ModelError(f"cannot load {model_path}: {error!r}") from None

    @cached_property
    def _grammars(self) -> "Grammars":
        from treadle.runner.grammar import Grammars  # most servers never see a grammar

        return Grammars(self._folder, self._config.vocab_size, self._config.eos_token_ids)

    def _load(self, config: ModelConfig, model_path: str, revision: str | None) -> CpuModel:
        architecture = check_supported(config)
        checkpoint = Checkpoint(fetch_weights(model_path, revision))
        return self._backend.compile(
            lambda packer: architecture(config, Weights(checkpoint, packer)), self._quantization
        )

    def _draw(self, chunk: Chunk, position: int, result: ChunkResult) -> _Draw:
        request, sampling = chunk.request, chunk.request.sampling
        rules = self._rules[request.key]
        if position < len(request.input_ids):
            return rules, position, request.input_ids[position], [], b""
        history, mask = [], b""
        if (
            sampling.frequency_penalty
            or sampling.presence_penalty
            or sampling.repetition_penalty != 1
        ):
            history = chunk.token_ids + chunk.draft[: position - chunk.end]
        if sampling.grammar:
            try:
                mask = bytes(self._grammars.mask(request.key))
            except RequestError as error:
                result.error = error.message
        return rules, position, _CHOOSE, history, mask

    def _record(
        self, chunk: Chunk, position: int, token: TokenLogprob, result: ChunkResult
    ) -> None:
        request = chunk.request
        guessed = position - chunk.end
        if result.error or (guessed > 0 and result.token_ids != chunk.draft[:guessed]):
            return
        if token.token_id < 0:
            result.error = "no token can be chosen: the logits are not finite or none is allowed"
        elif position < len(request.input_ids):
            result.prompt_logprobs.append(token)
        else:
            result.token_ids.append(token.token_id)
            if request.logprobs:
                result.logprobs.append(token)
            if request.sampling.grammar:
                try:
                    result.grammar_finished = self._grammars.accept(request.key, token.token_id)
                except RequestError as error:
                    result.error = error.message
