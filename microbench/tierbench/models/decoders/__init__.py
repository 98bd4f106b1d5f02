"""Language models given by their Hugging Face config.json alone.

`config` reads the file into an `Architecture`. `forward_pass` builds its network, and imports onnx.
"""

from tierbench.models.decoders.architecture import Architecture
from tierbench.models.decoders.config import DIMS, config_path, is_config, read_architecture

__all__ = ["DIMS", "Architecture", "config_path", "is_config", "read_architecture"]
