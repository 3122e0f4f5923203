"""A conversation, and the prompt that a model's chat template makes of it."""

import inspect
import re
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from cluster.errors import InvalidRequestError
from cluster.text.tokenizer import Tokenizer
from cluster.types import Json

# Arguments of the renderer itself, which a request must not pass off as template variables.
RENDERER_ARGUMENTS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
} - {"documents"}
DEVELOPER_ROLE = re.compile(r"""['"]developer['"]""")  # OpenAI's name for `system`, in a template


@dataclass(frozen=True)
class Conversation:
    """The arguments of transformers' `apply_chat_template`.

    A message's content is text, or a list of parts that each have a `text`.
    """

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    documents: list[Json] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # any others that the template reads

    @property
    def prefill(self) -> str:
        """The text that the answer continues, if the last message is left open."""
        content = self.messages[-1].get("content", "") if self.continue_final_message else ""
        return content if isinstance(content, str) else "".join(part["text"] for part in content)

    def template(self, tokenizer: Tokenizer) -> str:
        return tokenizer.template(with_tools=bool(self.tools))

    def render(self, tokenizer: Tokenizer) -> str:
        """It blocks while the template runs. Raises `InvalidRequestError`."""
        if taken := RENDERER_ARGUMENTS & self.variables.keys():
            param = "chat_template_kwargs"
            raise InvalidRequestError(f"{param} may not set {min(taken)}", param)
        variables = {
            "tools": self.tools or None,
            "documents": self.documents or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        }
        messages = self.messages
        if not DEVELOPER_ROLE.search(self.template(tokenizer)):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return tokenizer.render_chat(messages, variables | self.variables)
        except ValueError as error:
            raise InvalidRequestError(str(error), "messages") from error
