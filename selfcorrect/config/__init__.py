"""Turns what the user asked for into the configuration that the driver runs.

`parsing.parse_options` checks the user's keywords and returns `RunOptions`. `resolve.resolve_config` combines those
with the preset and with what is stored, and returns a `SweepConfig`. A probe gets its `SweepConfig` from the stored
manifest instead, through `from_manifest.config_from_manifest`.
"""
