"""How much memory a model takes, whole or in shards."""

from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Footprint:
    """A model's size, in parameters. A shard holds some layers, and at most the embeddings or the head beside them."""

    parameters: int
    outside_layers: int
    max_shards: int  # The number of layers, or 1 for a model that cannot be split.
    cache_values_per_token: int = 0  # Keys and values, summed over all layers.
    quantised_bytes: int | None = None  # The size of quantised weights, which does not depend on the dtype.
    # The possible numbers of shards, if the engine uses tensor parallelism. One worker then drives all of the shards,
    # on one node.
    tensor_splits: tuple[int, ...] = ()

    def weight_bytes(self, value_bytes: int, shards: int = 1) -> float:
        """Return the memory that the largest shard's weights take."""
        bytes_per_parameter = self.quantised_bytes / self.parameters if self.quantised_bytes else value_bytes
        return self.largest_shard(shards) * bytes_per_parameter

    def largest_shard(self, shards: int) -> float:
        """Return the number of parameters in the largest shard."""
        if shards == 1 or self.tensor_splits:
            return self.parameters / shards
        per_layer = (self.parameters - self.outside_layers) / self.max_shards
        return per_layer * -(-self.max_shards // shards) + self.outside_layers
