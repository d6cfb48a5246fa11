"""What a sweep's manifest keeps of its training."""

from pydantic import BaseModel


class Gain(BaseModel):
    """What RL did on held-out prompts. Rewards are in standard deviations of the base's replies to one prompt."""

    prompts: int
    reward: tuple[float, float]  # With its standard error.
    at_one_length: tuple[float, float]  # The same, less what the change in length accounts for.
    tokens: tuple[float, float]  # Of a reply, before and after.
    kl: float  # A token.

    def __str__(self) -> str:
        return (
            "held-out reward {:+.2f} ± {:.2f}, and {:+.2f} ± {:.2f} at one length".format(
                *self.reward, *self.at_one_length
            )
            + f", on {self.prompts:,} prompts, with a KL of {self.kl:.3f} a token"
        )
