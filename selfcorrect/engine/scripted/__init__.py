"""The engine for a `ScriptedModel`, which answers by calling a function of the user's."""
