from budwood import (
    autograd as autograd,
    conversion as conversion,
    cuda as cuda,
    data as data,
    encoding as encoding,
    errors as errors,
    generation as generation,
    inference as inference,
    io as io,
    linalg as linalg,
    lora as lora,
    memory as memory,
    models as models,
    nn as nn,
    optim as optim,
    server as server,
    training as training,
    utils as utils,
)
from budwood.chat.replies.parser import parse_reply as parse_reply
from budwood.chat.replies.reply import Reply as Reply, ToolCall as ToolCall
from budwood.conversion import export as export, quantize as quantize
from budwood.encoding import Encoder as Encoder
from budwood.errors import BudwoodError as BudwoodError
from budwood.generation import (
    LLM as LLM,
    AutoregressiveModel as AutoregressiveModel,
    BatchScheduler as BatchScheduler,
    Completion as Completion,
    GenerateConfig as GenerateConfig,
    RequestId as RequestId,
    SamplingStrategy as SamplingStrategy,
    SchedulerLimits as SchedulerLimits,
    SpeculationStats as SpeculationStats,
    SpeculativeConfig as SpeculativeConfig,
    Update as Update,
    generate as generate,
    generate_speculative as generate_speculative,
)
from budwood.io import ModelMetadata as ModelMetadata, load as load, save as save
from budwood.nn import Batch as Batch, KVCache as KVCache, KVSpec as KVSpec
from budwood.tensors import *  # noqa: F403
from budwood.training import FinetuneConfig as FinetuneConfig, evaluate as evaluate, finetune as finetune

__version__: str
