"""The fields that we read from a server's chat completion."""

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from selfcorrect.common.replies import split_thought

_MESSAGE = "choices", 0, "message"


class Token(BaseModel):
    token: str | None = None
    bytes: list[int] | None = None
    logprob: float | None = None

    @property
    def text(self) -> str:
        """The token's text, with the vocabulary's marks for a space replaced by spaces."""
        text = bytes(each % 256 for each in self.bytes).decode(errors="replace") if self.bytes else self.token or ""
        return text.replace("▁", " ").replace("Ġ", " ")


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Completion(BaseModel):
    message: _Message = Field(validation_alias=AliasPath(*_MESSAGE))
    finish_reason: str | None = Field(None, validation_alias=AliasPath("choices", 0, "finish_reason"))
    listed: list[Token] | None = Field(
        None, validation_alias=AliasPath("choices", 0, "logprobs", "content", 0, "top_logprobs")
    )
    model: str | None = None
    system_fingerprint: str | None = None
    prompt_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens"))
    thought_tokens: int | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("usage", "completion_tokens_details", "reasoning_tokens"), AliasPath("usage", "reasoning_tokens")
        ),
    )

    @property
    def content(self) -> str:
        """The reply's text. A refusal counts as a reply, although OpenAI puts it in a separate field."""
        content = self.message.content
        text = "".join(part.text for part in content) if isinstance(content, list) else content
        return text or self.message.refusal or ""

    @property
    def thought(self) -> str:
        return self.message.reasoning_content or self.message.reasoning or split_thought(self.content)[0]

    @property
    def reply(self) -> str:
        return split_thought(self.content)[1]

    @property
    def thinks(self) -> bool:
        """Whether the model thought, visibly or not, or was cut off just as it began to."""
        has_only_begun = self.content.strip() and not self.reply.strip() and self.is_cut_off
        return bool(self.thought.strip() or self.thought_tokens or has_only_begun)

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length"
