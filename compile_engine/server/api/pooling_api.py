"""This module has the requests and responses of embedding, classifying, scoring and reranking."""

import base64
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from compile_engine.engine.client import ClassifyRequest, EmbedRequest, PoolingOutput, Request, ScoreRequest, as_prompts
from compile_engine.errors import RequestError
from compile_engine.server.api import unsupported
from compile_engine.server.api.json_writer import Json, LazyList
from compile_engine.server.api.protocol import Alias, InferenceBody, Items
from compile_engine.validation import blaming


class Document(BaseModel):
    text: str


class PoolingBody(InferenceBody):
    truncate_prompt_tokens: int | None = None  # -1 for the model's limit

    @abstractmethod
    def response_fields(self, outputs: Sequence[PoolingOutput], texts: Sequence[Any]) -> Json:
        """Returns the fields of this route's response, besides the model and the usage."""

    def _texts(self) -> list[Any]:
        self.refuse_unsupported()
        texts = as_prompts(self._prompts())
        if not texts:
            with blaming("prompt"):
                raise RequestError("There is no input.")
        return [text.text if isinstance(text, Document) else text for text in texts]


@dataclass
class PoolingResponseBuilder:
    model: str
    body: PoolingBody
    texts: Sequence[Any]
    prompt_tokens: int

    def response(self, outputs: Sequence[PoolingOutput]) -> Json:
        return {
            "model": self.model,
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
            **self.body.response_fields(outputs, self.texts),
        }


class EmbeddingRequest(PoolingBody):
    UNSUPPORTED = unsupported.EMBEDDING

    input: Annotated[str | list[Any], Alias("prompt")]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None

    def _prompts(self) -> Any:
        return self.input

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        return EmbedRequest(
            prompts=texts,
            adapters=[adapter] * len(texts),
            truncate=self.truncate_prompt_tokens,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
        )

    def response_fields(self, outputs: Sequence[PoolingOutput], texts: Sequence[Any]) -> Json:
        rows = (
            {"object": "embedding", "index": output.index, "embedding": self._encode(output.data)} for output in outputs
        )
        return {"object": "list", "data": LazyList(rows)}

    def _encode(self, embedding: Tensor) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(embedding.numpy().astype("<f4").tobytes()).decode()
        return embedding.tolist()


class ClassificationRequest(PoolingBody):
    UNSUPPORTED = unsupported.CLASSIFICATION

    input: Annotated[str | list[Any], Alias("prompt")]

    def _prompts(self) -> Any:
        return self.input

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        return ClassifyRequest(
            prompts=texts,
            adapters=[adapter] * len(texts),
            truncate=self.truncate_prompt_tokens,
        )

    def response_fields(self, outputs: Sequence[PoolingOutput], texts: Sequence[Any]) -> Json:
        rows = (
            {"index": output.index, **vars(output.data), "num_classes": len(output.data.probs)} for output in outputs
        )
        return {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "data": LazyList(rows)}


class PairsRequest(PoolingBody):
    """vLLM's `/v1/score` takes one text against many, or as many on each side."""

    UNSUPPORTED = unsupported.RERANK

    text_1: str | Items[str] = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: str | Items[str] = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))

    def _prompts(self) -> Any:
        return self.text_2

    def to_request(self, adapter: Any) -> Request:
        queries = as_prompts(self.text_1)
        documents = self._texts()
        if len(queries) == 1:
            queries = queries * len(documents)
        if len(queries) != len(documents):
            message = f"text_1 has {len(queries)} texts for {len(documents)}. Give one, or as many."
            with blaming("text_1"):
                raise RequestError(message)
        pairs = list(zip(queries, documents, strict=True))
        return ClassifyRequest(
            prompts=pairs,
            adapters=[adapter] * len(pairs),
            truncate=self.truncate_prompt_tokens,
            as_score=True,
        )

    def response_fields(self, outputs: Sequence[PoolingOutput], texts: Sequence[Any]) -> Json:
        rows = [{"object": "score", "index": output.index, "score": float(output.data)} for output in outputs]
        return {"id": f"score-{uuid.uuid4().hex}", "object": "list", "data": rows}


class RerankRequest(PoolingBody):
    UNSUPPORTED = unsupported.RERANK

    query: str
    documents: Annotated[str | Items[str | Document], Alias("prompt")]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None

    def _prompts(self) -> Any:
        return self.documents

    def to_request(self, adapter: Any) -> Request:
        texts = self._texts()
        return ScoreRequest(
            prompts=texts,
            adapters=[adapter] * len(texts),
            truncate=self.truncate_prompt_tokens,
            query=self.query,
        )

    def response_fields(self, outputs: Sequence[PoolingOutput], texts: Sequence[Any]) -> Json:
        ranked = sorted(outputs, key=lambda output: -float(output.data))
        if self.top_n:
            ranked = ranked[: self.top_n]
        results = []
        for output in ranked:
            result: Json = {"index": output.index, "relevance_score": float(output.data)}
            if self.return_documents is not False:
                result["document"] = {"text": texts[output.index]}
            results.append(result)
        return {"id": f"rerank-{uuid.uuid4().hex}", "results": LazyList(results, is_flat=True)}
