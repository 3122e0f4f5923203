"""A chat conversation, and its rendering into a prompt by the model's chat template."""

import inspect
import re
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from cluster.errors import InvalidRequestError
from cluster.text.chat_template import plain_message
from cluster.text.harmony import is_harmony
from cluster.text.harmony_chat import harmony_messages, harmony_variables
from cluster.text.tokenizer import Tokenizer
from cluster.types import Json

# Parameters of transformers' template renderer. A request may not set them through
# `chat_template_kwargs`, which is only for template variables.
RENDERER_ARGUMENTS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
} - {"documents"}
# Matches a template that handles `developer`, OpenAI's newer name for the `system` role.
SYSTEM_ROLES = "system", "developer"
DEVELOPER_ROLE = re.compile(r"""['"]developer['"]""")


@dataclass(frozen=True)
class Conversation:
    """The arguments of transformers' `apply_chat_template`.

    A message's content is text, or a list of parts that each have a `text` or are an image.
    `image_urls` has the images' sources in order.
    """

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    documents: list[Json] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Extra template variables: `chat_template_kwargs`.
    variables: Json = field(default_factory=dict)
    image_urls: list[str] = field(default_factory=list)
    # Whether system messages may be joined into one at the start, if the template refuses them.
    may_join_system: bool = False

    @property
    def prefill(self) -> str:
        """With `continue_final_message`, the text that the answer continues; otherwise empty."""
        content = self.messages[-1].get("content", "") if self.continue_final_message else ""
        return (
            content
            if isinstance(content, str)
            else "".join(part.get("text", "") for part in content)
        )

    def template(self, tokenizer: Tokenizer) -> str:
        """The source of the chat template that applies to this conversation."""
        return tokenizer.template(with_tools=bool(self.tools))

    def render(self, tokenizer: Tokenizer) -> str:
        """Render the prompt text. Raises `InvalidRequestError`.

        It blocks while the template runs, so do not call it on the event loop.
        """
        if taken := RENDERER_ARGUMENTS & self.variables.keys():
            param = "chat_template_kwargs"
            raise InvalidRequestError(f"{param} may not set {min(taken)}", param)
        variables = {
            "tools": self.tools or None,
            "documents": self.documents or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        } | self.variables
        messages, template = self.messages, self.template(tokenizer)
        if self.tools and "xml_tools" in template:  # SmolLM3's name for them
            variables = {"xml_tools": self.tools} | variables
        if is_harmony(template):
            messages, variables = harmony_messages(messages), harmony_variables(variables)
        if not DEVELOPER_ROLE.search(template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return tokenizer.render_chat(messages, variables)
        except ValueError as error:
            if self.may_join_system and any(m["role"] in SYSTEM_ROLES for m in self.messages[1:]):
                return replace(self, messages=_with_one_system(self.messages)).render(tokenizer)
            raise InvalidRequestError(str(error), "messages") from error


def _with_one_system(messages: list[Json]) -> list[Json]:
    texts = (plain_message(m)["content"] for m in messages if m["role"] in SYSTEM_ROLES)
    others = (m for m in messages if m["role"] not in SYSTEM_ROLES)
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]
