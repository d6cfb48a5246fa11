"""Trains models for recipes: supervised fine-tuning, reward models, RL, and made sizes."""
