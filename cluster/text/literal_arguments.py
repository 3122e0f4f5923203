"""Converting arguments that are written as literals, by Python's rules or by Gemma's, to JSON.

    (city='Oslo', days=[1, None])        {city:<|"|>Oslo<|"|>,days:[1,null]}

The two differ only in brackets, separators and quotes, so one reader takes both, and JSON too.
"""

import json
import re

RAW_QUOTE = '<|"|>'  # Gemma's, inside which nothing is escaped
# No alternative matches until the text shows where it ends, so a piece may stop anywhere.
TOKEN = re.compile(
    r"""(?P<quote> <\|"\|> | \"{3} | '{3} | "(?="?[^"]) | '(?='?[^']) )
    | (?P<open> [{\[(] ) | (?P<close> [}\])] ) | (?P<comma> , ) | (?P<colon> [:=] )
    | (?P<space> \s+ ) | (?P<word> [^,:=\[\]{}()"'<]{1,1024}+ (?=[,:=\]})]) )""",
    re.VERBOSE,
)
ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|[^uxU])")
STRING_STOPS = {RAW_QUOTE: re.compile(re.escape(RAW_QUOTE))} | {
    quote: re.compile(rf"\\|{quote}") for quote in ('"', "'", '"""', "'''")
}
CLOSERS = {"{": "}", "[": "]", "(": ")"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class LiteralArguments:
    """Reads from the opening bracket to its closing one. Strings are passed on as they come.

    It does not check the grammar: malformed arguments give text that is not JSON, or never end.
    """

    def __init__(self) -> None:
        self.done = self._owes_comma = self._at_key = False
        self._open: list[tuple[str, bool]] = []  # each bracket's closer, and if it is an object
        self._quote = ""  # of the string that is being read, if one is

    def read(self, text: str) -> tuple[str, str]:
        written, at = [], 0
        while not self.done:
            piece, end = self._read_string(text, at) if self._quote else self._read_token(text, at)
            if end == at:
                break
            written.append(piece)
            at = end
        return "".join(written), text[at:]

    def _read_token(self, text: str, at: int) -> tuple[str, int]:
        """Returns the token's JSON and its end, which is `at` if there is no whole token."""
        if not (token := TOKEN.match(text, at)):
            return "", at
        kind, word = token.lastgroup, token[0].strip()
        if kind == "space":
            return "", token.end()
        if kind == "comma":  # it waits for the next item, since Python allows one after the last
            self._owes_comma, self._at_key = True, self._open[-1][1]
            return "", token.end()
        if kind == "close":
            if word != self._open[-1][0]:
                return "", at
            is_object = self._open.pop()[1]
            self.done, self._owes_comma = not self._open, False
            return "}" if is_object else "]", token.end()
        comma, self._owes_comma = ", " * self._owes_comma, False
        return comma + self._convert(kind, word), token.end()

    def _convert(self, kind: str | None, word: str) -> str:
        is_key, self._at_key = self._at_key, False
        if kind == "quote":
            self._quote = word
            return '"'
        if kind == "open":
            self._at_key = is_object = word == "{" or not self._open
            self._open.append((CLOSERS[word], is_object))
            return "{" if is_object else "["
        if kind == "colon":
            return ": "
        return f'"{_escaped(word)}"' if is_key else PYTHON_WORDS.get(word, word)

    def _read_string(self, text: str, at: int) -> tuple[str, int]:
        """Returns the JSON of a run of plain text, an escape or the closing quote, and its end."""
        stop = STRING_STOPS[self._quote].search(text, at)
        end = stop.start() if stop else len(text) - len(self._quote) + 1  # a quote may be cut
        if end > at:
            return _escaped(text[at:end]), end
        if stop and stop[0] == self._quote:
            self._quote = ""
            return '"', stop.end()
        if escape := ESCAPE.match(text, at) if stop else None:
            return _json_escape(escape[0]), escape.end()
        return "", at


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _json_escape(escape: str) -> str:
    """A Python or JSON escape in JSON. As in Python, an unknown one keeps its backslash."""
    if escape[1] in '"\\/bfnrtu':
        return escape
    if escape[1] in "xU" and (code := int(escape[2:], 16)) <= 0x10FFFF:
        return json.dumps(chr(code))[1:-1]
    return {"'": "'", "\n": ""}.get(escape[1], _escaped(escape))
