"""Finding a model, an adapter or a data set: in a folder, then in the Hugging Face cache, then on the hub.

`repository` reads the cache and downloads, and `failures` explains what goes wrong. `models`, `gguf` and
`datasets` choose the files of each, and `bases` goes from an adapter to its model.
"""

from budwood.io.hub.bases import find_model_and_adapter
from budwood.io.hub.datasets import HubDataset
from budwood.io.hub.models import find_adapter, find_config, find_model

__all__ = ["HubDataset", "find_adapter", "find_config", "find_model", "find_model_and_adapter"]
