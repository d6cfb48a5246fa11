"""Which fast paths a model takes, and why not the others."""

from dataclasses import dataclass, field

TREE, DECODE, COMPILE, CACHE = "tree", "decode", "compile", "cache"
VLLM = "vLLM"  # Followed by its version, it stands among the paths of a model that it ran.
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
        self.states[path] = f"not used: {obstacle}" if obstacle else ON

    def turn_off(self, path: str, reason: str) -> None:
        self.states[path] = OFF + reason
        self.notices.append(notice(path, reason))
