"""Records which fast paths are switched on for a model, and why the others are not."""

from dataclasses import dataclass, field

TREE, DECODE, COMPILE, CACHE = "tree", "decode", "compile", "cache"
VLLM = "vLLM"  # A model that ran on vLLM lists this name, followed by the version, as its fast path.
ON, OFF = "on", "switched off: "
DESCRIPTIONS = {
    TREE: "the token tree",
    DECODE: "the decode loop",
    COMPILE: "compiling",
    CACHE: "the model's own cache",
}


def notice(path: str, reason: str) -> str:
    return f"{DESCRIPTIONS.get(path, path)} is switched off, as {reason}"


@dataclass
class Switches:
    states: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def is_on(self, path: str) -> bool:
        return self.states.get(path) == ON

    def offer(self, path: str, obstacle: str | None = None) -> None:
        """Switch a path on or, given an `obstacle`, record why it is not used.

        Unlike `turn_off`, this adds no notice.
        """
        self.states[path] = f"not used: {obstacle}" if obstacle else ON

    def turn_off(self, path: str, reason: str) -> None:
        self.states[path] = OFF + reason
        self.notices.append(notice(path, reason))
