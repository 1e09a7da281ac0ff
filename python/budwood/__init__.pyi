from budwood import autograd as autograd
from budwood import data as data
from budwood import errors as errors
from budwood import generation as generation
from budwood import inference as inference
from budwood import io as io
from budwood import lora as lora
from budwood import memory as memory
from budwood import models as models
from budwood import nn as nn
from budwood import optim as optim
from budwood import server as server
from budwood import training as training
from budwood.errors import BudwoodError as BudwoodError
from budwood.generation import LLM as LLM
from budwood.generation import AutoregressiveModel as AutoregressiveModel
from budwood.generation import BatchScheduler as BatchScheduler
from budwood.generation import Completion as Completion
from budwood.generation import GenerateConfig as GenerateConfig
from budwood.generation import RequestId as RequestId
from budwood.generation import SamplingStrategy as SamplingStrategy
from budwood.generation import SchedulerLimits as SchedulerLimits
from budwood.generation import SpeculativeConfig as SpeculativeConfig
from budwood.generation import generate as generate
from budwood.generation import generate_speculative as generate_speculative
from budwood.io import ModelMetadata as ModelMetadata
from budwood.io import load as load
from budwood.io import save as save
from budwood.nn import Batch as Batch
from budwood.nn import KVCache as KVCache
from budwood.nn import KVSpec as KVSpec
from budwood.tensors import *  # noqa: F403
from budwood.training import FinetuneConfig as FinetuneConfig
from budwood.training import evaluate as evaluate
from budwood.training import finetune as finetune

__version__: str
