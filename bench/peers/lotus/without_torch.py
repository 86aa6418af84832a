"""Imports LOTUS without its local embeddings, which a map never uses. That saves gigabytes and startup time."""

import sys
from unittest.mock import MagicMock

import work  # Sets the environment that LiteLLM reads on import.

sys.modules.update(torch=MagicMock(Tensor=type("Tensor", (), {})), sentence_transformers=MagicMock())

import lotus
from lotus.models import LM
