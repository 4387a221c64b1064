"""Any other `model_type`, whose layers come from `register_model` or an entry point."""

from treadle.models.families.gemma4 import Gemma4Family
from treadle.models.families.gpt2 import Gpt2Family
from treadle.models.families.qwen3 import SparseLayers
from treadle.models.families.qwen3_5 import LinearLayers


class OutsideFamily(SparseLayers, LinearLayers):
    """Its sizes are read under Llama's and Qwen's names, in any known spelling."""

    model_type = ""
    spellings = Gpt2Family.spellings | Gemma4Family.spellings | SparseLayers.spellings
